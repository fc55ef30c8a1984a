"""Any stack's config as a recipe."""

import inspect
import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

from jaxoptim import dialects
from jaxoptim.core.errors import ConfigError, listing, suggestion
from jaxoptim.dialects.files import ConfigLike, load_config
from jaxoptim.dialects.schema import COMMON_FACTS, PositiveCount, one_of, parse
from jaxoptim.recipe.recipe import Recipe


def read_config(config: ConfigLike, source: str | None = None, **facts: Any) -> Recipe:
    """The recipe that a config of recap, Cerebras, consistency, Emmental or SLM-Lab describes.

        tx = jaxoptim.read_config("params.yaml").build()

    Args:
        config: The path of a YAML or JSON file, a mapping or an argparse Namespace. It may be the
            whole config or only its optimizer section, or what `Recipe.to_json` wrote.
        source: "recap", "cerebras", "consistency", "emmental" or "slm_lab". The default is the
            stack whose keys the config has.
        **facts: What only the run knows: `steps_per_epoch`, `total_steps`, and the keywords of
            that dialect's `translate`.

    Raises:
        ConfigError: It names the file and the path of the key.
    """
    if source is not None:
        spelt = source.replace("-", "_") if isinstance(source, str) else source
        source = parse(Annotated[str, one_of(*dialects.SOURCES)], spelt, ("source",))
    for fact in facts.keys() & COMMON_FACTS:
        facts[fact] = parse(PositiveCount | None, facts[fact], (fact,))
    document = load_config(config)
    try:
        if source is None and document.keys() == {"format", "recipe"}:
            _facts_among([], facts, "A stored recipe")
            return Recipe.from_json(json.dumps(document, default=repr))
        source = source or _detect(document)
        translate = getattr(dialects, source).translate
        parameters = inspect.signature(translate).parameters.values()
        known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        return translate(document, **_facts_among(known, facts, source))
    except ConfigError as error:
        if not isinstance(config, str | os.PathLike):
            raise
        raise ConfigError(f"{os.fspath(config)}: {error}") from None


def _detect(document: Mapping[str, Any]) -> str:
    claims = [source for source in dialects.SOURCES if getattr(dialects, source).detect(document)]
    if claims == ["recap", "cerebras"] and _is_lone_name(document):
        return "recap"  # `{adam: {lr: ...}}` is recap's very spelling. Cerebras' is `Adam`.
    if len(claims) == 1:
        return claims[0]
    if claims:
        raise ConfigError(
            f"This config has keys of {listing(claims)}. Choose one with source=... "
            "(on the command line, --source)."
        )
    raise ConfigError(
        f"No stack's optimizer section is among the keys ({listing(document) or 'none'}). Pass "
        f"that section, or name the stack with source=... (on the command line, --source): "
        f"{listing(dialects.SOURCES)}."
    )


def _is_lone_name(document: Mapping[str, Any]) -> bool:
    section = document.get("optimizer", document)
    return isinstance(section, Mapping) and len(section) == 1


def _facts_among(known: list[str], facts: Mapping[str, Any], owner: str) -> dict[str, Any]:
    for fact in facts:
        if fact not in (allowed := [*known, *COMMON_FACTS]):
            raise ConfigError(f"{owner} takes no fact {fact!r}. {suggestion(fact, allowed)}")
    return {fact: value for fact, value in facts.items() if fact in known}
