"""Python runs this in every process that the tests start. The collector would take a good part of torch's import."""

import gc

gc.set_threshold(100_000)
