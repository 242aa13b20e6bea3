"""The (M, N, K) of the matrix products that are measured."""

from tilewright._frameworks import Shape

LAYERS = [(6144, 4096), (28672, 4096), (4096, 14336)]  # Llama-3-8B: qkv, gate and up, down
PREFILL: list[Shape] = [*((2048, *layer) for layer in LAYERS), (4096,) * 3, (4608, 12288, 3072), (512, 4096, 4096)]
DECODE: list[Shape] = [(m, *layer) for m in (1, 16) for layer in LAYERS]
BATCHED: list[Shape] = [(m, *layer) for m in (64, 128) for layer in LAYERS]
SWEEP: list[Shape] = [(m, 14336, 4096) for m in (32, 96, 160, 320, 600, 1024)]
BLOCK_SCALED: list[Shape] = [
    (4096, 7168, 16384),
    (4096, 7168, 2048),
    (2048, 6144, 4096),
    (512, 4096, 4096),
    (128, 7168, 16384),
    (64, 4096, 7168),
]
RAGGED: list[Shape] = [
    (1000, 50257, 768),
    (4095, 4097, 4099),
    (2049, 4104, 4104),
    (333, 7000, 5000),
    (128, 128, 65536),
    (64, 512, 32768),
]
FP32: list[Shape] = [(1, 4096, 4096), (64, 4096, 4096), (512, 768, 768), (4096, 3072, 768), (4096,) * 3]
# These have the sizes of Gemma 2, Phi-4, Mistral Small, Command R, OLMo 2 and Falcon 3. No cost model has seen them.
OTHER_LAYERS = [
    (36864, 4608),
    (4608, 36864),
    (3584, 14336),
    (7680, 5120),
    (5120, 17920),
    (5120, 32768),
    (22528, 8192),
    (5120, 27648),
    (23040, 3072),
    (3072, 23040),
]
FUSED: list[Shape] = [(4608, 12288, 3072), (8192, 3072, 768), (16, 28672, 4096)]
ONE_ROW: list[Shape] = [(1, 2048, 2048)]
