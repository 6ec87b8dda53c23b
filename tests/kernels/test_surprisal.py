import pytest
import torch

from ctx_engine.kernels.surprisal import compute_surprisal, compute_surprisal_reference

pytestmark = pytest.mark.usefixtures("device_limits")


def generate_inputs(device, num_tokens, hidden_size, vocab_size, dtype=torch.float32, has_bias=False):
    hidden = torch.randn(num_tokens, hidden_size + 8, device=device).to(dtype)[:, :hidden_size]
    weight = (torch.randn(vocab_size, hidden_size, device=device) * 4 / hidden_size**0.5).to(dtype)
    targets = torch.randint(vocab_size, (num_tokens,), device=device)
    return hidden, weight, targets, torch.randn(vocab_size, device=device).to(dtype) if has_bias else None


def compute_expected(hidden, weight, targets, bias, softcap=0, dtype=torch.float64):
    z = torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype))
    log_p = (softcap * (z / softcap).tanh() if softcap else z).double().log_softmax(-1)
    return torch.stack([-log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)])


@pytest.mark.parametrize(
    ("shape", "has_bias", "softcap", "is_column_major"),
    [
        ((1, 1, 1), False, 0, False),
        ((130, 64, 2048), False, 0, True),
        ((37, 76, 4099), True, 0, False),
        ((5, 1030, 300), True, 3.0, False),
    ],
)
def test_kernel_and_reference_match_the_definition(device, shape, has_bias, softcap, is_column_major):
    hidden, weight, targets, bias = generate_inputs(device, *shape, has_bias=has_bias)
    arguments = hidden, weight.T.contiguous().T if is_column_major else weight, targets, bias, softcap
    for function in (compute_surprisal, compute_surprisal_reference):
        actual = torch.stack(function(*arguments)).double()
        torch.testing.assert_close(actual, compute_expected(*arguments), atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "hidden_size"), [(torch.bfloat16, 96), (torch.float16, 1088)])
def test_low_precision_is_no_worse_than_pytorch(device, dtype, hidden_size):
    arguments = generate_inputs(device, 40, hidden_size, 1000, dtype)
    expected = compute_expected(*arguments)
    errors = (torch.stack(compute_surprisal(*arguments)) - expected).abs().amax(1)
    assert (errors <= (compute_expected(*arguments, dtype=dtype) - expected).abs().amax(1)).all()


def test_fp16_inputs_accumulate_in_fp32(device):
    arguments = *generate_inputs(device, 131, 72, 2400, torch.float16, has_bias=True), 20.0
    actual = torch.stack(compute_surprisal(*arguments)).double()
    torch.testing.assert_close(actual, compute_expected(*arguments), atol=1e-4, rtol=1e-5)


def test_bits_are_independent_of_run_and_batch(device):
    hidden, weight, targets, _ = generate_inputs(device, 150, 32, 2100, torch.float16)
    expected = torch.stack(compute_surprisal(hidden, weight, targets))
    assert torch.equal(torch.stack(compute_surprisal(hidden[101:], weight, targets[101:])), expected[:, 101:])
