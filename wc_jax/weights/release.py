"""The names and the SHA-256 hashes of the files that the authors publish, or tell their users to download."""

REPO = "ZiyangYe/WorldCast"
DATA_REPO = "datasets/ZiyangYe/WorldCast-data"
WAN = "Wan-AI/Wan2.2-TI2V-5B"
WAN_DIFFUSERS = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"

REVISIONS = {WAN: "921dbaf3f1674a56f47e83fb80a34bac8a8f203e", DATA_REPO: "2a6ff8729b84d528175b2d1a10563666b460b778"}
"""The revisions that the authors name."""

GENERATORS = {
    "2": "worldcast_stage2_bidirectional_fp32.safetensors",
    "2s": "worldcast_stage2s_bidirectional_fp32.safetensors",
    "3": "worldcast_stage3_ar_fp32.safetensors",
    "4": "worldcast_4step_bf16.safetensors",
}
PROMPT = "fixed_prompt_umt5xxl_bf16.safetensors"
GENERATOR_BYTES = 10**10  # No file of a generator of the released size is smaller.
YAW_GAIN = 1.45

HASHES = {
    GENERATORS["2"]: ("3af10355a31e19069dad8a810d38b31cd041c4d5af4460d4d4eb6966af09445e",),
    GENERATORS["2s"]: (
        "83704993f1f6024ce9a4f65987d2dd69dc6172a39a038a3668b2c28dd26fa77b",
        "68883cf28a38b0cde657aa5864df453a419ed35797f09b6283468402765f9c94",
    ),
    GENERATORS["3"]: (
        "a8d39e8b88a0a9e8bd0d65ac804755778ece76839993667055e02eddf878e2c0",
        "e510c06a4040ee401ca1dde5f04005ad1052182f3a5b33ceca7bc1c1d1306dca",
    ),
    GENERATORS["4"]: (
        "7cfd85b59de04968814a5d560cf6258c91ede0d3a850bd759fe5cc91c5c35b31",
        "8737c86b94659ba08469778fc20a5e309d9b96b6e9b4bfb3cb816d538db21f17",
    ),
    PROMPT: ("a4157803a2c381835b219c079b7d811b7950c3fb2c47741d4552b7bba37cbd0a",),
    "state_model.safetensors": ("86fbf7e11418c568c2a33c8163774b52d1392dde9619e0dc5d9b277251547b23",),
    "depth_head.safetensors": ("ab599fcd68115142cf3b946e147f3cb89465d0b389371cc3501e1eb3101f6e76",),
    "depth_readout.safetensors": ("6994480d726b7e958f519e835fa306b7045cfb19171ade4aebcb594a67ccd873",),
}
"""For each weight file of `REPO`. A second hash is that of the same weights under earlier tensor names."""

PICKLES = {
    "Wan2.2_VAE.pth": "20eb789667fa5e60e7516bf509512f6cb61f01b0aa0695eadaea930c13892b36",
    "taew2_2.pth": "d053e216ca50e2bb837bbcd79b85f0366bea00e5938025572382a773b74c559a",
}
"""The only PyTorch files that are read."""
