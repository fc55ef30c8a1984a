"""The parameter shapes of real models."""

Shapes = dict[str, tuple[int, ...]]


def _dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def _transformer(vocabulary: int, positions: int, width: int, layers: int, packed: bool) -> Shapes:
    shapes = {"words": (vocabulary, width), "positions": (positions, width)} | _norm("norm", width)
    for index in range(layers):
        for name in ["qkv"] if packed else ["query", "key", "value"]:
            shapes |= _dense(f"layer{index}.{name}", width, 3 * width if packed else width)
        shapes |= _dense(f"layer{index}.out", width, width)
        shapes |= _dense(f"layer{index}.up", width, 4 * width)
        shapes |= _dense(f"layer{index}.down", 4 * width, width)
        shapes |= _norm(f"layer{index}.norm1", width) | _norm(f"layer{index}.norm2", width)
    return shapes


def minilm() -> Shapes:
    """MiniLM-L6: 22.6 M parameters."""
    return _transformer(30522, 512, 384, 6, packed=False)


def gpt2() -> Shapes:
    """GPT-2: 124 M parameters."""
    return _transformer(50257, 1024, 768, 12, packed=True)


def recommender(towers: int = 16) -> Shapes:
    """The dense part of a ranking model: a three-layer perceptron for each task."""
    shapes: Shapes = {}
    for index in range(towers):
        for layer, sizes in enumerate([(1024, 512), (512, 256), (256, 1)]):
            shapes |= _dense(f"tower{index}.{layer}", *sizes)
    return shapes


def small_leaves(count: int) -> Shapes:
    """Biases, scales and small matrices, of 64 to 4,096 values."""
    sizes = [(64,), (256,), (32, 32), (768,), (64, 64)]
    return {f"leaf{index}": sizes[index % len(sizes)] for index in range(count)}


def llama_layer() -> Shapes:
    """One layer of Llama 2 7B: 202 M parameters in nine leaves."""
    shapes: Shapes = dict.fromkeys(("query", "key", "value", "out"), (4096, 4096))
    shapes |= {"gate": (11008, 4096), "up": (11008, 4096), "down": (4096, 11008)}
    return shapes | {"norm1": (4096,), "norm2": (4096,)}
