"""Models of the transformers package, and published designs in torch's layers."""

import torch
from torch import nn

from . import OFFSET, Entry


class Calling(nn.Module):
    """A model with one tensor as its output."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def hub(kind, config, shape, function=lambda model, x: model(x)[0], values="normal", has_attention=False, **options):
    def build():
        import transformers

        settings = getattr(transformers, f"{config}Config")(**options)
        return Calling(getattr(transformers, kind)(settings), function)

    return Entry(build, shape, "transformers", values, has_attention)


BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SPECIAL | {"use_cache": False}


def text(kind, config, **options):
    """The tokens from 40 up count as padding, wherever they stand."""

    def masked(model, x):
        return model(input_ids=x, attention_mask=x < 40)[0]

    return hub(
        kind, config, (12,), masked, "tokens", True, **BLOCKS, vocab_size=50, max_position_embeddings=64, **options
    )


def conv(inputs, outputs, size=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.split, self.join = conv(inputs, outputs), conv(3 * half, outputs)
        self.bottleneck = nn.Sequential(conv(half, half, 3), conv(half, half, 3))

    def forward(self, x):
        first, second = self.split(x).chunk(2, 1)
        return self.join(torch.cat([first, second, second + self.bottleneck(second)], 1))


class Detector(nn.Module):
    """After YOLO: cross-stage blocks, pyramid pooling, a feature pyramid, and boxes that are decoded in place."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(conv(3, 8, 3, 2), conv(8, 16, 3, 2), CrossStage(16, 16), conv(16, 24, 3, 2))
        self.coarse = nn.Sequential(conv(24, 32, 3, 2), CrossStage(32, 32), conv(32, 16))
        self.pool, self.pooled, self.up = nn.MaxPool2d(5, 1, 2), conv(48, 32), nn.Upsample(scale_factor=2)
        self.merge, self.heads = CrossStage(56, 24), nn.ModuleList(nn.Conv2d(width, 16, 1) for width in (24, 32))
        self.register_buffer("anchors", torch.tensor([[0.1, 0.15], [0.25, 0.2]]).view(1, 2, 1, 2))

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        coarse = self.pooled(torch.cat([coarse, once := self.pool(coarse), self.pool(once)], 1))
        levels = self.merge(torch.cat([self.up(coarse), fine], 1)), coarse
        return torch.cat([self.boxes(head(level)) for head, level in zip(self.heads, levels, strict=True)], 1)

    def boxes(self, x):
        batch, _, height, width = x.shape
        cells = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)
        y = x.view(batch, 2, 8, -1).transpose(2, 3).sigmoid().clone()
        y[..., :2] = (y[..., :2] * 2 - 0.5 + cells.view(-1, 2)) / width
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y.flatten(1, 2)


class Denoiser(nn.Module):
    """After NSNet2: two GRUs give a gain for each frequency of each frame."""

    def __init__(self):
        super().__init__()
        self.first, self.gru = nn.Linear(33, 24), nn.GRU(24, 24, 2, batch_first=True)
        self.gains = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 33), nn.Sigmoid())

    def forward(self, x):
        return x * self.gains(self.gru(self.first(x).relu())[0])


def style_net():
    """After Johnson and others' network for style transfer."""

    def block(layer, width):
        return [layer, nn.InstanceNorm2d(width, affine=True), nn.ReLU()]

    down = [nn.ReflectionPad2d(2), *block(nn.Conv2d(3, 8, 5), 8), *block(nn.Conv2d(8, 16, 3, 2, 1), 16)]
    return nn.Sequential(*down, *block(nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), 8), nn.Conv2d(8, 3, 3, 1, 1), nn.Tanh())


def with_statistics(model, x):
    norms = {norm: norm.momentum for norm in model.modules() if isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d))}
    for norm in norms:
        norm.train().momentum = 1.0
        nn.init.constant_(norm.bias, OFFSET)
    with torch.no_grad():
        model(torch.tensor(x))
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model.eval()


def upernet():
    import transformers

    stages = {"out_features": [f"stage{index}" for index in (1, 2, 3, 4)]}
    backbone = transformers.ResNetConfig(**STAGES, layer_type="basic", **stages)
    config = transformers.UperNetConfig(backbone_config=backbone, hidden_size=16, use_auxiliary_head=False)
    return Calling(transformers.UperNetForSemanticSegmentation(config), lambda model, x: model(x).logits)


IMAGE, LAYERS = (3, 64, 64), "torch's layers"
STAGES = {"embedding_size": 16, "hidden_sizes": [32, 32, 64, 64], "depths": [1, 1, 1, 1]}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
MODELS = {
    "ResNet": hub("ResNetForImageClassification", "ResNet", IMAGE, **STAGES, num_labels=10),
    "RegNetY": hub("RegNetForImageClassification", "RegNet", IMAGE, **STAGES, groups_width=8, num_labels=10),
    "BiT": hub("BitForImageClassification", "Bit", IMAGE, **STAGES, num_groups=4, num_labels=10),
    "PoolFormer": hub(
        "PoolFormerForImageClassification", "PoolFormer", IMAGE, hidden_sizes=[8, 16, 16, 32], depths=[1, 1, 1, 1]
    ),
    "DeepLabV3": hub(
        "MobileNetV2ForSemanticSegmentation", "MobileNetV2", IMAGE, depth_multiplier=0.35, output_stride=16
    ),
    "UPerNet": Entry(upernet, IMAGE, "transformers"),
    "HiFi-GAN vocoder": hub(
        "SpeechT5HifiGan",
        "SpeechT5HifiGan",
        (8, 16),
        lambda model, x: model(x),
        model_in_dim=16,
        upsample_initial_channel=32,
        upsample_rates=[4, 4],
        upsample_kernel_sizes=[8, 8],
        initializer_range=0.1,
    ),
    "EnCodec decoder": hub(
        "EncodecModel",
        "Encodec",
        (16, 12),
        lambda model, x: model.decoder(x),
        hidden_size=16,
        num_filters=4,
        upsampling_ratios=[4, 2],
    ),
    "DAC decoder": hub(
        "DacModel",
        "Dac",
        (16, 12),
        lambda model, x: model.decoder(x),
        encoder_hidden_size=4,
        downsampling_ratios=[2, 4],
        decoder_hidden_size=32,
    ),
    "wav2vec 2.0 features": hub(
        "Wav2Vec2Model",
        "Wav2Vec2",
        (800,),
        lambda model, x: model.feature_extractor(x),
        **ENCODER,
        conv_dim=[16] * 7,
    ),
    "ConvNeXt": hub(
        "ConvNextForImageClassification",
        "ConvNext",
        IMAGE,
        has_attention=True,
        hidden_sizes=[8, 16, 16, 32],
        depths=[1, 1, 1, 1],
    ),
    "DINOv2": hub("Dinov2Model", "Dinov2", (3, 56, 56), has_attention=True, **ENCODER, image_size=42),
    "BERT": text("BertModel", "Bert"),
    "RoBERTa": text("RobertaModel", "Roberta", pad_token_id=0),
    "ALBERT": text("AlbertModel", "Albert", embedding_size=16),
    "DeBERTa-v2": text("DebertaV2Model", "DebertaV2"),
    "MPNet": text("MPNetModel", "MPNet"),
    "ModernBERT": text("ModernBertModel", "ModernBert", local_attention=8, **SPECIAL, cls_token_id=1, sep_token_id=2),
    "T5 encoder": text("T5EncoderModel", "T5", d_kv=8, d_ff=64, use_cache=False),
    "GPT-2": text("GPT2LMHeadModel", "GPT2", **DECODER),
    "Llama": text("LlamaForCausalLM", "Llama", **DECODER, num_key_value_heads=2),
    "Qwen3": text("Qwen3ForCausalLM", "Qwen3", **DECODER, num_key_value_heads=2, head_dim=8),
    "GPT-NeoX": text("GPTNeoXForCausalLM", "GPTNeoX", **DECODER, rotary_pct=0.5),
    "ViT": hub("ViTModel", "ViT", (3, 32, 32), has_attention=True, **BLOCKS, image_size=32, patch_size=8),
    "Swin": hub(
        "SwinModel",
        "Swin",
        (3, 32, 32),
        has_attention=True,
        image_size=32,
        patch_size=2,
        embed_dim=16,
        window_size=4,
        depths=[2, 2],
        num_heads=[2, 4],
    ),
    "SegFormer": hub(
        "SegformerForSemanticSegmentation",
        "Segformer",
        (3, 32, 32),
        has_attention=True,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
    ),
    "Whisper encoder": hub(
        "WhisperModel",
        "Whisper",
        (16, 32),
        lambda model, x: model.encoder(x)[0],
        has_attention=True,
        d_model=32,
        encoder_layers=2,
        decoder_layers=0,
        encoder_attention_heads=4,
        encoder_ffn_dim=64,
        num_mel_bins=16,
        max_source_positions=16,
        vocab_size=50,
        decoder_start_token_id=1,
        **SPECIAL,
    ),
    "wav2vec 2.0": hub(
        "Wav2Vec2Model",
        "Wav2Vec2",
        (200,),
        has_attention=True,
        **BLOCKS,
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
    ),
    "Audio spectrogram transformer": hub(
        "ASTModel",
        "AST",
        (32, 16),
        has_attention=True,
        **BLOCKS,
        patch_size=8,
        frequency_stride=8,
        time_stride=8,
        max_length=32,
        num_mel_bins=16,
    ),
    "YOLO-style detector": Entry(Detector, IMAGE, LAYERS),
    "NSNet2-style denoiser": Entry(Denoiser, (16, 33), LAYERS),
    "Style transfer": Entry(style_net, (3, 32, 32), LAYERS),
}
