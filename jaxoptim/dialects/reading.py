"""`read_config`: detects the source of a config, and translates it into a recipe."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from jaxoptim import dialects
from jaxoptim.core.errors import ConfigError, TreeError, listing, suggestion
from jaxoptim.dialects.facts import COMMON_FACTS
from jaxoptim.dialects.files import ConfigLike, read_with
from jaxoptim.dialects.frameworks import framework_by_key, source_by_key
from jaxoptim.dialects.messages import warn
from jaxoptim.dialects.schema import PositiveCount, one_of, parse
from jaxoptim.recipe.recipe import Recipe

_NAMES = {"cerebras": "Cerebras", "emmental": "Emmental", "slm_lab": "SLM-Lab"}
_NAMES |= {"transformers": "the Hugging Face Trainer"}
_BY_HAND = (
    "Build the optimizer with jaxoptim.optimizer and jaxoptim.schedule, or migrate a run from "
    "its checkpoint with bridges.load."
)


def read_config(config: ConfigLike, source: str | None = None, **facts: Any) -> Recipe:
    """Reads the config of another training framework, and returns its `Recipe`.

        tx = jaxoptim.read_config("params.yaml").build()

    A key that changes training but is not applied gives an `UnusedKeyWarning`.

    Args:
        config: The path of a YAML, JSON or TOML file, a mapping, an argparse Namespace, or
            `TrainingArguments` as an object or as `training_args.bin`. It may be the whole config,
            only its optimizer section, or the output of `Recipe.to_json`.
        source: One of `jaxoptim.dialects.SOURCES`, such as "cerebras" or "transformers". By
            default, it is detected from the keys of the config.
        **facts: Values that the config needs but does not contain: `steps_per_epoch`,
            `total_steps`, and the keywords of the dialect's `translate`.

    Raises:
        ConfigError: The config is invalid, or a fact is missing. The message names the file, the
            path of the key and the source that was assumed.
    """
    if source is not None:
        normalized = source.replace("-", "_") if isinstance(source, str) else source
        source = parse(Annotated[str, one_of(*dialects.SOURCES)], normalized, ("source",))
    for fact in facts.keys() & COMMON_FACTS:
        facts[fact] = parse(PositiveCount | None, facts[fact], (fact,))
    return read_with(lambda document: _recipe(document, source, facts), config)


def with_facts(
    translate: Callable[..., Recipe], facts: Mapping[str, Any], owner: str
) -> Callable[[Mapping[str, Any]], Recipe]:
    """Binds `facts` to `translate`. An unknown fact raises an error that names `owner`."""
    parameters = inspect.signature(translate).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return functools.partial(translate, **_facts_among(known, facts, owner))


def _facts_among(known: list[str], facts: Mapping[str, Any], owner: str) -> dict[str, Any]:
    for fact in facts:
        if fact not in (allowed := [*known, *COMMON_FACTS]):
            raise ConfigError(f"{owner} takes no fact {fact!r}. {suggestion(fact, allowed)}")
    return {fact: value for fact, value in facts.items() if fact in known}


def _recipe(document: Mapping[str, Any], source: str | None, facts: Mapping[str, Any]) -> Recipe:
    if source is None and document.keys() == {"format", "recipe"}:
        _facts_among([], facts, "A stored recipe")
        return Recipe.from_json(json.dumps(document, default=repr))
    source = _source_from_key(document, source) or source or _detect(document)
    dialect, name = getattr(dialects, source), _NAMES.get(source, source)
    if not dialect.detect(document):
        _check_choice(document, dialect.KEYS, name)
    try:
        return with_facts(dialect.translate, facts, source)(document)
    except (ConfigError, TreeError) as error:
        kind = ConfigError if isinstance(error, ConfigError) else TreeError
        raise kind(f"{error} (Read as a config of {name}, source={source!r}.)") from None


def _candidates(document: Mapping[str, Any]) -> list[str]:
    """The sources that recognize the config by more than a single key."""
    sources = (source for source in dialects.SOURCES if source != source_by_key(document))
    return [source for source in sources if getattr(dialects, source).detect(document)]


def _source_from_key(document: Mapping[str, Any], chosen: str | None) -> str | None:
    """The source that a single key identifies. Raises if it is unsupported or is not `chosen`."""
    if (other := framework_by_key(document)) is None:
        return None
    # Many frameworks share flags such as `optim`, but not whole sections or `warmup_perc`.
    sections = {key: value for key, value in document.items() if isinstance(value, Mapping | list)}
    if "warmup_perc" in document or _candidates(sections):
        return None
    (framework, key), source = other, source_by_key(document)
    if source is not None and chosen in (None, source):
        return source
    remedy = f"Pass source={source!r}." if source else f"jaxoptim does not read those. {_BY_HAND}"
    raise ConfigError(
        f"This looks like a config of {framework}, as it has the key {key!r}. {remedy}"
    )


def _detect(document: Mapping[str, Any]) -> str:
    candidates = _candidates(document)
    if candidates == ["recap", "cerebras"] and _is_lone_name(document):
        return "recap"  # `{adam: {lr: ...}}` is recap's form. Cerebras writes `Adam`.
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise ConfigError(
            f"This config has keys of {listing(candidates)}. Choose one with source=... "
            "(on the command line, --source)."
        )
    raise ConfigError(
        f"No known optimizer section is among the keys ({listing(document) or 'none'}). If the "
        f"config belongs to one of {listing(dialects.SOURCES)}, pass its optimizer section, or "
        f"name the source with source=... (on the command line, --source). Otherwise: {_BY_HAND}"
    )


def _is_lone_name(document: Mapping[str, Any]) -> bool:
    section = document.get("optimizer", document)
    return isinstance(section, Mapping) and len(section) == 1


def _check_choice(document: Mapping[str, Any], known: set[str], name: str) -> None:
    """Checks a config that was not detected as the chosen source, whose defaults it would get."""
    unknown = [key for key in document if str(key).lower() not in known]
    if not unknown:
        return
    if not document.keys() & known & {"optim", "optimizer"}:
        raise ConfigError(
            f"This is not a config of {name}: it has none of its typical keys, and {name} does "
            f"not know {listing(unknown)}. If it is from another framework: {_BY_HAND}"
        )
    warn(
        f"{name} does not know the keys {listing(unknown)}. They are not applied, and what the "
        f"config leaves out has the defaults of {name}."
    )
