"""fairseq's epoch iterator over our steps. An item is a group: one batch for each replica."""

from collections.abc import Callable, Iterator
from typing import Any

from fairseq.data.iterators import CountingIterator, EpochBatchIterating

from fairseq_tpu.config.options import GROUP
from fairseq_tpu.data.batching.layout import Layout
from fairseq_tpu.data.batching.steps import Steps
from fairseq_tpu.data.feeding.groups import Group, GroupMaker
from fairseq_tpu.data.feeding.loader import Loader
from fairseq_tpu.data.feeding.schedule import Schedule
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.errors import UsageError

STATE_VERSION = 3
"""Version 2 adds `whole_rows` and `dealing` to a layout. Version 3 adds stretches of fairseq's own
batches, and the layout in use."""

OpenLoader = Callable[[Callable[[int], Group], range, tuple[int, ...]], Loader]
"""From what makes a step's group, the steps, and a seed."""


class Feed:
    """Makes and serves the groups of some steps. The layout may come, or change, at any time."""

    def __init__(
        self,
        survey: Survey,
        steps: Steps,
        maker: GroupMaker,
        open_loader: OpenLoader,
        seed: tuple[int, ...],
        layout: Callable[[], Layout | None],
        update_freq: int = 1,
    ) -> None:
        self.survey, self.steps, self._maker, self._open_loader = survey, steps, maker, open_loader
        self._seed, self._layout, self._update_freq = seed, layout, update_freq
        self._loader: Loader | None = None

    def group(self, step: int, layout: Layout | None) -> Group:
        return self._maker.group(
            self.survey, self.steps, step, layout, self._seed, self._update_freq
        )

    def _open(self, start: int) -> tuple[Loader, Layout | None]:
        self.close()
        layout, steps = self._layout(), range(start, len(self.steps))
        self._loader = self._open_loader(lambda step: self.group(step, layout), steps, self._seed)
        return self._loader, layout

    def groups(self, start: int = 0) -> Iterator[Group]:
        loader, layout = self._open(start)
        for step in range(start, len(self.steps)):
            if self._layout() is not layout:
                loader, layout = self._open(step)
            yield next(loader)

    def next_epoch_itr(self, **unused: Any) -> CountingIterator:
        """That is all that fairseq asks of an iterator for validation."""
        return CountingIterator(self.groups(), total=len(self.steps))

    def close(self) -> None:
        if self._loader is not None:
            self._loader.close()


class GroupIterator(EpochBatchIterating):
    """Serves one training epoch; fairseq asks the trainer for the next."""

    def __init__(
        self,
        schedule: Schedule,
        feed_for: Callable[[Schedule], Feed],
        halfway: Callable[[], None] = lambda: None,
    ) -> None:
        """`halfway` is called once, when half of the steps that it serves are done."""
        self.schedule, self.epoch = schedule, schedule.epoch
        self._feed_for, self._halfway = feed_for, halfway
        self.feed: Feed | None = None
        self._served: CountingIterator | None = None
        self.stock_cfg: Any = None
        """That of a checkpoint which is being loaded, in case stock fairseq has written it."""
        self.stored_layout: Callable[[], dict[str, Any] | None] = lambda: None
        """The shapes depend on the epoch that they were chosen in, so a checkpoint keeps them."""

    @property
    def survey(self) -> Survey:
        return self.schedule.survey

    def __len__(self) -> int:
        return len(self.schedule.steps if self._served is None else self._served)

    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    def next_epoch_itr(self, *unused: Any, **also_unused: Any) -> CountingIterator:
        """The schedule has read the flags that fairseq passes here."""
        start, self.feed = self.schedule.start, self._feed_for(self.schedule)
        self._served = CountingIterator(
            self._groups(self.feed, start), start=start, total=len(self.feed.steps)
        )
        return self._served

    def _groups(self, feed: Feed, start: int) -> Iterator[Group]:
        for number, group in enumerate(feed.groups(start)):
            if number == (len(feed.steps) - start) // 2:
                self._halfway()
            yield group

    def end_of_epoch(self) -> bool:
        return self._served is not None and not self._served.has_next()

    @property
    def iterations_in_epoch(self) -> int:
        return self.schedule.start if self._served is None else self._served.n

    def close(self) -> None:
        if self.feed is not None:
            self.feed.close()

    def state_dict(self) -> dict[str, Any]:
        ours = {"version": STATE_VERSION, "layout": self.stored_layout()}
        state = {"version": 2, "epoch": self.epoch + 1, "iterations_in_epoch": 0, "shuffle": True}
        if self.end_of_epoch():
            return {**state, GROUP: ours}
        done = self.iterations_in_epoch
        return {
            **state,
            "epoch": self.epoch,
            "iterations_in_epoch": self.schedule.stocks_position(done),
            "shuffle": self.schedule.shuffle,
            GROUP: ours | self.schedule.state_after(done),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours = state_dict.get(GROUP)
        if ours is None:
            if steps := state_dict.get("iterations_in_epoch"):
                self.schedule.resume_stock(self.stock_cfg, steps)
            return
        if ours["version"] > STATE_VERSION:
            raise UsageError(
                "the checkpoint's place in the epoch was written by a newer fairseq_tpu; "
                "upgrade, or add --reset-dataloader"
            )
        self.stored_layout = lambda: ours.get("layout")
        if any(stretch["steps"] for stretch in ours.get("history", ())):
            self.schedule.resume(ours, state_dict["shuffle"])
