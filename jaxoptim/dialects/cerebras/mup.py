"""The factors by which muP scales the rates in Model Zoo's GPT, BERT and T5 models."""

from collections.abc import Mapping
from typing import Any

from jaxoptim.dialects.cerebras import quirks as quirk
from jaxoptim.dialects.messages import KeyPath, warn_differs
from jaxoptim.dialects.schema import Positive, parse

_BASE = "mup_base_"
_DIMENSIONS = ("hidden_size", "filter_size", "d_model", "d_ff", "d_kv")


def mup_factors(model: Mapping[str, Any], at: KeyPath, quirks: list[str]) -> dict[str, float]:
    """The factor of each layer type, from the `mup_base_` keys of the model's section."""
    ratios = {}
    for key in model:
        if not (key.startswith(_BASE) and model[key]):
            continue
        dimension = key.removeprefix(_BASE)
        if dimension in _DIMENSIONS and model.get(dimension):
            base, width = (parse(Positive, model[k], (*at, k)) for k in (key, dimension))
            ratios[dimension] = base / width
        else:
            remedy = f"Add {dimension} to the model, or put" if dimension in _DIMENSIONS else "Put"
            consequence = (
                "the muP factor is unknown, so the learning rates of the layers that it scales "
                f"are wrong. {remedy} the factors in adjust_learning_rate"
            )
            quirks.append(warn_differs((*at, key), consequence))
    factors = _gpt_or_bert(ratios, str(model.get("name") or "").lower())
    if not model.get("use_transformer_initialization"):
        factors |= _t5(ratios)
    quirks += [quirk.MUP] if any(factor != 1 for factor in factors.values()) else []
    return factors


def _gpt_or_bert(ratios: Mapping[str, float], name: str) -> dict[str, float]:
    is_encoder = "bert" in name or "esm" in name
    factors: dict[str, float] = {}
    # Older configs do not name their model. Use both halves; only one will match any parameters.
    for half in ["encoder"] if is_encoder else ["decoder"] if name else ["encoder", "decoder"]:
        if "hidden_size" in ratios:
            types = [f"{half}_attention", f"{half}_input_ffn"]
            types += ["pooler"] if half == "encoder" else []
            factors |= dict.fromkeys(types, ratios["hidden_size"])
        if "filter_size" in ratios:
            factors[f"{half}_output_ffn"] = ratios["filter_size"]
    return factors


def _t5(ratios: Mapping[str, float]) -> dict[str, float]:
    factors, in_half = {}, {}
    if width := ratios.get("d_model"):
        factors = dict.fromkeys(["embedding", "lm_head"], width**0.5)
        in_half["input_ffn"] = width
        in_half["qkv_projection"] = width if "d_kv" in ratios else width**0.5
        in_half["output_projection"] = ratios.get("d_kv", width**0.5)
    if "d_ff" in ratios:
        in_half["output_ffn"] = ratios["d_ff"]
    for half in "encoder", "decoder":
        factors |= {f"{half}_{kind}": factor for kind, factor in in_half.items()}
    return factors
