"""The architectures that `make test` sweeps. As a module, it rewrites their table in the docs."""

from pathlib import Path

from benchmarks.tables import markdown, rewrite
from tests.sweep.trial import SAME, SENSITIVE, try_architecture

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"

# Each with what is unusual about it, if anything.
ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "phi3"], ""),
    "gemma2": "a scaled embedding",
    "gemma3_text": "a scaled embedding",
    "gpt2": "transposed layers",
    "falcon": "its own linear class",
    "olmo": "no parameter but its matrices",
    "rwkv": "rescales its weights",
    "mamba": "reads a child's weight, and writes to it as it is initialized",
    "mamba2": "reads a child's weight",
    "mixtral": "experts, whose keys are renamed on loading",
    "olmoe": "experts, and a router whose product depends on alignment",
    "qwen3_moe": "experts",
    "qwen3_next": "experts, and linear attention",
    "deepseek_v3": "routed and shared experts",
    "gpt_oss": "transposed experts with biases",
    **dict.fromkeys(["bert", "modernbert", "deberta-v2", "xlm-roberta", "mpnet"], ""),
    "bart": "three embeddings and a head, all tied",
    "blenderbot": "position embeddings that take a shape",
    "t5": "looks at a weight's dtype",
    "whisper": "1-D convolutions, and its own embedding class",
    "wav2vec2": "a grouped convolution under weight norm",
    "wavlm": "reads its children's weights",
    **dict.fromkeys(["vit", "swin", "clip", "llava", "qwen2_vl"], ""),
    "siglip": "torch's attention, in a head",
    "convnext": "depthwise convolutions",
    "resnet": "batch norms",
}


def row(kind, trial):
    fused = {0: "no", 1: "yes"}.get(trial.fused, "in part")
    tested = "passes" if trial.outcome in (SAME, SENSITIVE) else trial.outcome
    return [f"`{kind}`", f"{trial.packed:.0%}", fused, tested, ARCHITECTURES[kind]]


if __name__ == "__main__":
    rows = [row(kind, try_architecture(kind)) for kind in ARCHITECTURES]
    headings = ["Model type", "Packed", "Fused", "Tested", "What is unusual"]
    rewrite(PAGE, {"Architectures": markdown([headings, *rows])})
