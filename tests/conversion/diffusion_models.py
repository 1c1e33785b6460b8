"""Small versions of the main architectures of diffusers."""

import torch

WIDTH = 16
CONVOLUTIONAL = {"block_out_channels": (8, WIDTH), "norm_num_groups": 4, "layers_per_block": 1}
AUTOENCODER = CONVOLUTIONAL | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
CONDITIONAL = CONVOLUTIONAL | {"cross_attention_dim": WIDTH, "attention_head_dim": 4}
DOWN_BLOCKS = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "in_channels": 4}
JOINT_TRANSFORMER = TRANSFORMER | {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}

# The shapes of inputs, without the batch axis.
IMAGE = 3, 16, 16
LATENT = 4, 8, 8
VIDEO = 4, 2, 8, 8
TEXT = {"encoder_hidden_states": (5, WIDTH), "timestep": ()}
POOLED_TEXT = TEXT | {"pooled_projections": (WIDTH,)}

# For each class name, its constructor arguments and the shapes of its inputs.
DIFFUSERS_MODELS = {
    "AutoencoderKL": (AUTOENCODER, {"sample": IMAGE}),
    "VQModel": (AUTOENCODER, {"sample": IMAGE}),
    "UNet1DModel": ({"extra_in_channels": 64}, {"sample": (2, 256), "timestep": ()}),
    "UNet2DModel": (
        CONVOLUTIONAL
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": IMAGE, "timestep": ()},
    ),
    "UNet2DConditionModel": (
        CONDITIONAL | DOWN_BLOCKS | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        TEXT | {"sample": LATENT},
    ),
    "UNet3DConditionModel": (
        CONDITIONAL
        | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D")}
        | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D")},
        TEXT | {"sample": VIDEO},
    ),
    "ControlNetModel": (
        CONDITIONAL | DOWN_BLOCKS | {"conditioning_embedding_out_channels": (4, 8)},
        TEXT | {"sample": LATENT, "controlnet_cond": IMAGE},
    ),
    "DiTTransformer2DModel": (
        TRANSFORMER | {"sample_size": 8},
        {"hidden_states": LATENT, "timestep": (), "class_labels": ()},
    ),
    "PixArtTransformer2DModel": (
        TRANSFORMER | {"sample_size": 8, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
        TEXT | {"hidden_states": LATENT},
    ),
    "SD3Transformer2DModel": (
        JOINT_TRANSFORMER | {"sample_size": 8, "caption_projection_dim": WIDTH},
        POOLED_TEXT | {"hidden_states": LATENT},
    ),
    "FluxTransformer2DModel": (
        JOINT_TRANSFORMER | {"num_single_layers": 2, "axes_dims_rope": (2, 2, 4)},
        POOLED_TEXT | {"hidden_states": (6, 4), "img_ids": (6, 3), "txt_ids": (5, 3)},
    ),
    "SanaTransformer2DModel": (
        TRANSFORMER
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8}
        | {"sample_size": 8, "cross_attention_dim": WIDTH, "caption_channels": WIDTH},
        TEXT | {"hidden_states": LATENT},
    ),
    "WanTransformer3DModel": (
        TRANSFORMER | {"text_dim": WIDTH, "ffn_dim": 24},
        TEXT | {"hidden_states": VIDEO},
    ),
}


def create_diffusers_model(class_name):
    """Return an untrained model, and keyword arguments with two samples."""
    import diffusers

    arguments, shapes = DIFFUSERS_MODELS[class_name]
    inputs = {
        name: torch.randn(2, *shape) if shape else torch.randint(10, (2,))
        for name, shape in shapes.items()
    }
    return getattr(diffusers, class_name)(**arguments), inputs
