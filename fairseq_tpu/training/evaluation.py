"""`fairseq-validate --tpu` and `fairseq-eval-lm --tpu`."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils, utils
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.logging import metrics, progress_bar
from torch import Tensor

from fairseq_tpu.config.job import XlaSettings, options_of, set_everywhere
from fairseq_tpu.criterions.cross_entropy import TokenScores
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.data.batching.custom_batches import make_custom_steps
from fairseq_tpu.data.batching.steps import Steps
from fairseq_tpu.data.feeding.groups import Group
from fairseq_tpu.data.feeding.iterator import Feed
from fairseq_tpu.data.feeding.loader import Loader
from fairseq_tpu.data.feeding.planner import Planner
from fairseq_tpu.data.feeding.stock_batches import Batching, stock_steps
from fairseq_tpu.data.feeding.survey import Survey, Surveyor
from fairseq_tpu.data.sources.context_window import Windows
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.family import objective_for
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.building import Builder, group_maker_for
from fairseq_tpu.training.bleu import Bleu, wants_bleu
from fairseq_tpu.training.task_hooks import own_hooks
from fairseq_tpu.training.validation import validate_group
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.hosts import Hosts

logger = logging.getLogger(__name__)


class _Evaluator:
    def __init__(
        self,
        cfg: Any,
        task: Any,
        model: Any,
        objective: Objective,
        devices: Devices,
        settings: XlaSettings,
    ) -> None:
        self.cfg, self.model, self.devices, self.settings = cfg, model, devices, settings
        self.task, self.options, self.objective = task, options_of(cfg), objective
        self.replicas = self.options.emulate_replicas or devices.count
        self.surveyor = Surveyor(cfg, self.options, task, model, self.replicas, objective.logs)

    def _steps_of(self, surveys: Sequence[Survey]) -> list[Steps]:
        if not self.surveyor.has_custom_batches:
            batching = Batching.for_validation(self.cfg, self.replicas)
            return [stock_steps(self.task, survey, batching, epoch=1) for survey in surveys]
        custom_batching = self.surveyor.custom_batching(
            surveys, [x.histogram() for x in surveys], training=False
        )
        return [
            make_custom_steps(survey.examples, survey.lengths, custom_batching, None)
            for survey in surveys
        ]

    def start(self, job: Any, surveys: Sequence[Survey], longest: int = 0) -> None:
        splits = list(zip(surveys, self._steps_of(surveys), strict=True))
        self._steps = {survey.name: steps for survey, steps in splits}
        builder = Builder(
            *(job, self.task, self.model, self.objective, self.devices, self.settings),
            *(self.options, self.replicas),
            longest=longest,
        )
        self.model.eval()
        self.objective.criterion.eval()
        planner = Planner.for_validation(self.surveyor, splits, self.devices.count)
        self.forward = builder.build([planner], updates=0)
        self._layout = builder.choices[0].layout
        planner.announce(self._layout)

    def groups(self, survey: Survey) -> Any:
        def open_loader(make: Callable[[int], Group], steps: range, seed: Any) -> Loader:
            return Loader(make, steps, self.cfg.dataset.num_workers, self.forward.upload, seed=seed)

        maker, seed = group_maker_for(self.devices, training=False), (self.cfg.common.seed, 1)
        feed = Feed(
            survey, self._steps[survey.name], maker, open_loader, seed, lambda: self._layout
        )
        return feed.next_epoch_itr()


def validate(
    cfg: Any, devices: Devices, settings: XlaSettings, hosts: Hosts, override_args: Any
) -> None:
    utils.reset_logging()
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        raise UsageError("give a batch's size with --max-tokens or --batch-size")
    set_everywhere(override_args, tpu=False, bf16=False)
    overrides = {**vars(override_args), **utils.eval_str_dict(cfg.common_eval.model_overrides)}
    (model,), saved, task = checkpoint_utils.load_model_ensemble_and_task(
        [cfg.common_eval.path], overrides, suffix=cfg.checkpoint.checkpoint_suffix
    )
    set_everywhere(saved, tpu=False)
    if "valid_step" in own_hooks(task):
        raise UnsupportedError(
            f"--task {saved.task._name} has a valid_step of its own, which runs on the "
            "host; drop --tpu"
        )
    criterion = task.build_criterion(saved.criterion)
    subsets = cfg.dataset.valid_subset.split(",")
    for subset in subsets:
        task.load_dataset(subset, combine=False, epoch=1, task_cfg=saved.task)
    evaluator = _Evaluator(cfg, task, model, objective_for(criterion, model), devices, settings)
    surveys = [evaluator.surveyor.survey(subset, training=False) for subset in subsets]
    bleu = Bleu(cfg, task, model, evaluator.replicas) if wants_bleu(task) else None
    evaluator.start(saved, surveys, bleu.longest() if bleu else 0)
    if bleu is not None:
        bleu.move_to_devices(evaluator.forward, may_gather=not settings.shard_weights)
    for survey in surveys:
        counts = iter([bleu.counts(survey.name, hosts.index, hosts.count) if bleu else None])
        progress = progress_bar.progress_bar(
            evaluator.groups(survey),
            log_format=cfg.common.log_format,
            log_interval=cfg.common.log_interval,
            prefix=f"valid on '{survey.name}' subset",
            default_log_format="simple" if cfg.common.no_progress_bar else "tqdm",
        )
        outputs = [
            x
            for group in progress
            for x in validate_group(evaluator.forward, group, hosts, next(counts, None))[0]
        ]
        with metrics.aggregate() as meters:
            task.reduce_metrics(outputs, criterion)
            progress.print(meters.get_smoothed_values(), tag=survey.name)


class _ScoredAlready:
    """Stands in for fairseq's scorer: each "sample" is a group, and carries its scores."""

    def __init__(self, *unused: Any) -> None:
        pass

    def generate(self, models: Any, sample: dict[str, Any]) -> list[list[dict[str, Tensor]]]:
        return sample["score"]()


class _ScoredText:
    def __init__(self, evaluator: _Evaluator, survey: Survey) -> None:
        self._forward, self._groups = evaluator.forward, evaluator.groups(survey)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for group in self._groups:
            samples = [sample for _, sample in group.by_replica() if sample]
            yield {
                "net_input": None,
                "id": torch.cat([sample["id"] for sample in samples]),
                "ntokens": sum(sample["ntokens"] for sample in samples),
                "score": lambda group=group: list(self._hypotheses(group)),
            }

    def _hypotheses(self, group: Group) -> Iterator[list[dict[str, Tensor]]]:
        pad = self._forward.objective.criterion.padding_idx
        for micro_step, samples in zip(group.micro_steps, group.samples, strict=True):
            _, (nll,), _ = self._forward.evaluate(micro_step)
            for sample, of_device in zip(samples.values(), nll, strict=True):
                for target, row in zip(sample["target"] if sample else (), of_device, strict=False):
                    scored = (target != pad).nonzero()[:, 0]
                    if len(scored):
                        yield [{"tokens": target[scored], "positional_scores": -row[scored]}]


def evaluate_language_model(cfg: Any, devices: Devices, settings: XlaSettings, main: Any) -> None:
    """Stock's command, with its batches and its scorer replaced."""
    if cfg.dataset.num_shards > 1 or options_of(cfg).pack or devices.hosts > 1:
        raise UnsupportedError(
            "fairseq-eval-lm --tpu runs on one host, without --num-shards or --pack"
        )
    if cfg.eval_lm.context_window >= cfg.task.tokens_per_sample:
        raise UsageError(
            f"--context-window must be below --tokens-per-sample {cfg.task.tokens_per_sample}"
        )
    load = checkpoint_utils.load_model_ensemble_and_task

    def load_and_take_over(*args: Any, **kwargs: Any) -> Any:
        (model,), saved, task = load(*args, **kwargs)

        def batches(
            dataset: Any, max_tokens: int, max_positions: Any, **unused: Any
        ) -> _ScoredText:
            cfg.dataset.max_tokens_valid = max_tokens
            kept = task.filter_indices_by_size(
                np.arange(len(dataset)), dataset, max_positions, True
            )
            windows = Windows(dataset, kept, cfg.eval_lm.context_window, cfg.task.tokens_per_sample)
            objective = TokenScores(CrossEntropyCriterion(task, False), model)
            evaluator = _Evaluator(cfg, task, model, objective, devices, settings)
            survey = evaluator.surveyor.survey_of(
                cfg.dataset.gen_subset, windows, training=False, filtered=True
            )
            evaluator.start(saved, [survey])
            return _ScoredText(evaluator, survey)

        task.eval_lm_dataloader = batches
        return [model], saved, task

    with (
        replaced(checkpoint_utils, "load_model_ensemble_and_task", load_and_take_over),
        replaced(sys.modules[main.__module__], "SequenceScorer", _ScoredAlready),
        replaced(torch.cuda, "is_available", lambda: False),
    ):
        main(cfg)
