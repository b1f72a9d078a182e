"""Torch's attention, transformer and recurrent layers, beside the unfused ones."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rowmill as rm
from tests.fusion.support import Formula, assert_near, assert_same, outputs_and_gradients, twins

LENGTH, WIDTH = 9, 12


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_biases(module):
    """Attention's biases start as zeros, which would hide a wrong slice of them."""
    for name, parameter in module.named_parameters():
        if "bias" in name or "norm" in name:
            nn.init.uniform_(parameter, 0.2, 1)
    return module


def histories(batch):
    padding = torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (batch, 1))
    return torch.randn(batch, LENGTH, WIDTH), padding


def assert_fused_alike(function, **parts):
    model = Formula(function, **parts)
    model.register_buffer("later", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))
    plain, fused = twins(with_biases(model), strict=True)
    for batch in (19, 2):
        assert_same(plain, fused, *histories(batch))
    return plain, fused


@pytest.mark.parametrize(
    "options",
    [
        lambda m, x, padding: {},
        lambda m, x, padding: {"key_padding_mask": padding, "average_attn_weights": False},
        lambda m, x, padding: {"attn_mask": m.later, "key_padding_mask": padding},
        lambda m, x, padding: {"attn_mask": m.later, "is_causal": True, "need_weights": False},
        lambda m, x, padding: {"attn_mask": (x @ x.mT).repeat_interleave(3, 0) / 9},
    ],
)
def test_multi_head_attention(options):
    def attend(self, x, padding):
        return self.layer(x, x * 2, x.tanh(), **options(self, x, padding))

    assert_fused_alike(attend, layer=nn.MultiheadAttention(WIDTH, 3, batch_first=True))


def test_attention_with_the_batch_second_and_keys_of_their_own_width():
    def attend(self, x, padding):
        x = x.transpose(0, 1)
        return self.layer(x[:2], x[..., :5], x[..., 5:], padding)[0].transpose(0, 1)

    assert_fused_alike(attend, layer=nn.MultiheadAttention(WIDTH, 2, kdim=5, vdim=7, bias=False))


def test_scaled_dot_product_attention():
    def attend(_, x, padding):
        heads = x.unflatten(2, (4, -1)).transpose(1, 2)
        attention = functional.scaled_dot_product_attention
        return [
            attention(heads, heads.flip(2), heads, is_causal=True, scale=0.3),
            attention(heads, heads, heads, padding[:, None, None]),  # some may attend to nothing
            attention(heads, heads[:, :2], heads[:, 2:], x[:, None, :, :LENGTH], enable_gqa=True),
        ]

    assert_fused_alike(attend)


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_a_transformer_in_training_and_on_its_fast_path(options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 20, dropout=0, batch_first=True, **options)
    plain, _ = assert_fused_alike(lambda m, x, padding: m.layer(x, m.later, padding), layer=layer)
    fused, (x, padding) = twins(plain.eval(), frozen=False, strict=True)[1], histories(7)
    with torch.no_grad():
        assert_near(fused(x, padding), plain(x, padding))


@pytest.mark.parametrize("kind", [0, 1, 2])
def test_the_fast_paths_themselves(kind):
    def attend(self, x, padding):
        mask = [self.later, padding, (padding[:, None, None] | self.later).expand(-1, 2, -1, -1)]
        layer, own = self.layer, self.layer.self_attn
        weights = own.in_proj_weight, own.in_proj_bias, own.out_proj.weight, own.out_proj.bias
        parts = layer.norm1, layer.norm2, layer.linear1, layer.linear2
        others = [tensor for part in parts for tensor in (part.weight, part.bias)]
        return (
            *torch._native_multi_head_attention(
                x, x, x, WIDTH, 2, *weights, mask[kind], True, True, kind
            ),
            torch._transformer_encoder_layer_fwd(
                x, WIDTH, 2, *weights, kind == 1, kind == 2, 1e-5, *others, mask[kind], kind
            ),
        )

    model = Formula(attend, layer=nn.TransformerEncoderLayer(WIDTH, 2, 20))
    model.register_buffer("later", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))
    (plain, fused), batch = twins(with_biases(model), strict=True), histories(7)
    with torch.no_grad():
        for found, expected in zip(fused(*batch), plain(*batch), strict=True):
            assert_near(found, expected)


def test_dropout_on_the_weights_keeps_their_mean_and_is_the_same_in_backward():
    def attend(_, x, values):
        return functional.scaled_dot_product_attention(x, x, values, dropout_p=0.25)

    values = torch.eye(8).repeat(500, 1, 1).requires_grad_()
    weights = rm.fuse(Formula(attend), strict=True, frozen=True)(torch.zeros(500, 8, 2), values)
    weights.sum().backward()
    assert math.isclose((weights == 0).float().mean(), 0.25, abs_tol=0.02)
    assert_near(weights[weights != 0].unique(), torch.tensor([1 / 6]))
    assert_near(values.grad[..., 0], weights.sum(1))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.GRU(WIDTH, 5, batch_first=True),
        lambda: nn.LSTM(WIDTH, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.RNN(WIDTH, 3, bias=False, batch_first=True),
    ],
)
def test_recurrent_layers(layer):
    assert_fused_alike(lambda m, x, _: m.layer(x[:, :4]), layer=layer())


def test_a_recurrent_layer_with_the_batch_second_and_a_first_state():
    def run(self, x, _):
        x = x.transpose(0, 1)
        outputs, last = self.layer(x[1:4], x[:1, :, :5].contiguous())
        return self.gru(outputs[0], last[0]), *self.lstm(outputs[1], (last[0], outputs[0]))

    assert_fused_alike(run, layer=nn.GRU(WIDTH, 5), gru=nn.GRUCell(5, 5), lstm=nn.LSTMCell(5, 5))


def test_heads_that_are_stacked_in_front_of_the_batch():
    def attend(_, x, padding):
        heads = torch.stack(x.split(4, 2))
        weights = torch.einsum("hbik,hbjk->hbij", heads, heads.tanh()).softmax(-1)
        return torch.einsum("hbij,hbjk->bihk", weights, heads)

    assert_fused_alike(attend)


def run_packed(self, x, lengths, first=None):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    outputs, last = self.layer(packed, first)
    return pad_packed_sequence(outputs, batch_first=True)[0], last


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.GRU, {}), (nn.LSTM, {"num_layers": 2, "bidirectional": True, "bias": False})],
)
def test_packed_sequences(monkeypatch, kind, options):
    plain, fused = twins(Formula(run_packed, layer=kind(4, 2, **options)), frozen=False)
    fused = pickle.loads(pickle.dumps(fused))
    for longest, has_first in ((37, False), (17, True)):
        lengths = torch.randint(1, longest, (20,)).index_fill(0, torch.tensor(3), longest)
        first = torch.randn(1, 20, 2) if kind is nn.GRU else tuple(torch.randn(2, 4, 20, 2))
        given = torch.randn(20, 40, 4), lengths, first if has_first else None
        expected = outputs_and_gradients(plain, *given)
        with monkeypatch.context() as patch:
            patch.setattr(kind, "permute_hidden", None)  # which torch's own forward calls
            found = outputs_and_gradients(fused, *given)
        for name in expected:
            assert_near(found[name], expected[name], what=name)
    with pytest.raises(RuntimeError):
        fused(torch.randn(20, 40, 3), lengths)


@pytest.mark.parametrize("is_inside", [True, False])
def test_an_encoder_gives_at_the_padding_what_torch_does_in_inference(is_inside):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
    model = with_biases(nn.TransformerEncoder(layer, 1, nn.LayerNorm(WIDTH)))
    if is_inside:
        model = Formula(lambda self, *a, **k: self.encoder(*a, **k).mean(1), encoder=model)
    plain, fused = twins(model.eval(), frozen=not is_inside, strict=True)
    x, last = histories(5)
    with torch.no_grad():
        for padding in (last, last.flip(1)):
            expected = plain(x, src_key_padding_mask=padding)
            assert_near(fused(x, src_key_padding_mask=padding), expected)


def test_a_transformer_with_causal_masks_is_compiled_whole():
    def forward(self, x, padding):
        return self.transformer(x, x.tanh(), self.later, self.later)

    transformer = nn.Transformer(WIDTH, 2, 1, 1, 8, dropout=0.0, batch_first=True)
    assert_fused_alike(forward, transformer=transformer)
