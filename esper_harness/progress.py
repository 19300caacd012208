"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import sys
import time

from tqdm import tqdm

__all__: list[str] = []

SECONDS_BETWEEN_LINES = 20.0


class Progress:
    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label, self.total, self.first = label, total, done
        self.started = self.printed = time.monotonic()
        self.bar = tqdm(desc=label, total=total, initial=done, smoothing=0.1, disable=not sys.stderr.isatty())

    def show(self, done: int, status: str) -> None:
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(done - self.bar.n)
        elif done >= self.total or now - self.printed > SECONDS_BETWEEN_LINES:
            left = (now - self.started) * max(0, self.total - done) / max(1, done - self.first)
            print(f"{self.label} {done}/{self.total}, {tqdm.format_interval(left)} left, {status}", flush=True)
            self.printed = now
        if done >= self.total:
            self.bar.close()
