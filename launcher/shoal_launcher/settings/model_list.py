"""A list of models, each with flags of its own on top of the server's."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

from shoal_launcher.errors import LaunchError
from shoal_launcher.settings.declarations import LogSettings, NetworkSettings, Settings
from shoal_launcher.settings.flags import flag_of
from shoal_router.config import DEFAULT_MODEL_NAME

# The settings that a model cannot have a value of its own for.
OF_THE_SERVER = {
    *(field.name for section in (NetworkSettings, LogSettings) for field in fields(section)),
    *("memory_budget", "device", "cuda_memory_fraction", "graceful_termination_timeout"),
    *("payload_limit", "max_client_batch_size", "validation_workers", "strict_model_names"),
}
# Those that cannot be meant for several models at once.
_OF_ONE_MODEL = (
    *("served_model_names", "revision", "weights_cache_override", "lora_adapters"),
    *("draft_model", "mmproj", "tokenizer_config_path", "chat_template", "pooling"),
)


def each_model(settings: Settings) -> list[Settings]:
    """The settings of each model, in order. Raises LaunchError."""
    models = [replace(settings, models=(), **own) for own in settings.models or [{}]]
    if len(models) == 1:
        return models
    for refusal in _refusals(settings, models):
        raise LaunchError(refusal)
    return [replace(model, strict_model_names=True) for model in models]


def loads_on_demand(models: Sequence[Settings]) -> bool:
    """Otherwise there is one, which loads at the start and never unloads."""
    return len(models) > 1 or bool(models[0].idle_unload or models[0].memory_budget)


def names_of(model: Settings) -> tuple[str, ...]:
    return model.served_model_names or (model.model_id,)


def adapter_names(model: Settings) -> set[str]:
    return {entry.partition("=")[0].partition("@")[0] for entry in model.lora_adapters}


def _refusals(shared: Settings, models: Sequence[Settings]) -> Iterator[str]:
    for field in _OF_ONE_MODEL:
        if getattr(shared, field) not in (None, (), "auto"):
            flag = flag_of(field.replace("_names", "_name"))
            yield (
                f"{flag} is for one model, and {len(models)} are listed: give it to that one, "
                f"under `models` in --config, as in `- {{model: NAME, {flag[2:]}: VALUE}}`"
            )
    names = [name for model in models for name in dict.fromkeys(names_of(model))]
    adapters = {name for model in models for name in adapter_names(model)}
    for name in names:
        if names.count(name) > 1:
            yield f"two models are called {name}: list it once, or give each a `name` in --config"
        if name in adapters:
            yield f"{name} is both a model's name and an adapter's: rename one"
        if name == DEFAULT_MODEL_NAME:
            yield f"{name} always means the first model that can do a task: choose another name"
