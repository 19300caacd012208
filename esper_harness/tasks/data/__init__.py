"""From files of images or text to cached splits and their batches."""
