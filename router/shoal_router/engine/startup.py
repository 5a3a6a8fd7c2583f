"""From a configuration to warm shards."""

import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from shoal_common.progress import Progress
from shoal_proto.shard_types import WarmupLimits, WarmupResult
from shoal_router.config import RouterConfig
from shoal_router.engine import limits
from shoal_router.engine.shared import Shared
from shoal_router.info import EngineInfo
from shoal_router.scheduling.budget import StepLimits
from shoal_router.scheduling.speculation.payoff import can_pay
from shoal_router.shards.group import ShardGroup
from shoal_router.shards.joining import join, require_same_model
from shoal_router.text.draft_vocabulary import require_same_vocabulary
from shoal_router.text.loading import ModelText, load_text

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Started:
    text: ModelText
    group: ShardGroup
    step_limits: StepLimits
    warmup_limits: WarmupLimits
    warm: WarmupResult
    info: EngineInfo


async def start_up(config: RouterConfig, shared: Shared, progress: Progress) -> Started:
    # The shards load the model meanwhile, which takes longer.
    loading = shared.while_loading(lambda: _load_text(config, shared))
    progress.stage = "loading the tokenizer"
    text = await _timed("Loaded the tokenizer", loading)
    progress.stage = "waiting for the shards to load the model"
    group = ShardGroup(await _timed("Reached the shards", join(config)))
    try:
        model = group.infos[0]
        require_same_model(config, text.stated_values, model)
        step_limits = limits.step_limits(config, model)
        warmup_limits = limits.warmup_limits(config, model, step_limits, text)
        progress.stage = "warming up"
        warm = await warm_up(group, warmup_limits, config.startup_timeout)
        info = limits.engine_info(config, model, step_limits, text, warm)
    except BaseException:
        await group.close()
        raise
    if not model.paged and (config.prefix_caching or config.speculate):
        logger.info("This model keeps a cache per sequence: no prefix caching or speculation")
    if warm.disk_cache and not info.prefix_caching:
        logger.warning("--disk-cache will not be used, as no prefix is cached")
    draft_model = config.draft_model and warm.draft_model
    if draft_model and not can_pay(draft_model, limits.cost_model(warm)):
        logger.warning(
            "--draft-model %s will hardly be used, as it is too slow beside %s: use a smaller one",
            config.draft_model,
            config.model_id,
        )
    logger.info(
        "Limits: %d tokens a request, %d in the KV cache, %d prompt tokens a step, %d sequences",
        info.max_total_tokens,
        info.max_batch_total_tokens,
        info.max_batch_prefill_tokens,
        info.max_batch_size,
    )
    return Started(text, group, step_limits, warmup_limits, warm, info)


async def warm_up(group: ShardGroup, warmup_limits: WarmupLimits, timeout: float) -> WarmupResult:
    warming = group.supervise(group.warm_up(warmup_limits, timeout))
    return await _timed("Warmed up", warming)


def _load_text(config: RouterConfig, shared: Shared) -> ModelText:
    text = load_text(config, shared.offloader)
    if shared.on_demand:
        text.tokenizer.stop_caching_words()
    require_same_vocabulary(config, text.tokenizer)
    return text


async def _timed(phase: str, work: Awaitable[T]) -> T:
    started = time.monotonic()
    result = await work
    logger.info("%s in %.1f s", phase, time.monotonic() - started)
    return result
