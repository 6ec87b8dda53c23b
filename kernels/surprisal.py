"""Each token's surprisal and the entropy of its prediction, from hidden states, with no logits in memory.

    z         = softcap(hidden @ weight.T + bias)
    surprisal = logsumexp(z) - z[target]
    entropy   = logsumexp(z) - sum of softmax(z) * z

The first kernel reduces each split of the vocabulary to a log-sum-exp and a mean logit. The second combines them in
a fixed order, and recomputes the target's logit, which keeps that search out of the inner loop. Splits and tiles
depend on the model and the device alone, so a row's bits depend neither on the run nor on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ctx_engine.kernels.launch import get_device_limits
from ctx_engine.kernels.softmax import MASK_VALUE, apply_softcap, finalize_softmax, init_softmax, update_online_softmax

SPLIT_SIZE = 2048  # vocabulary entries for one program; the reference's logits of one split stay in a CPU's cache


def compute_surprisal_reference(
    hidden: Tensor,  # [token, hidden_size]
    weight: Tensor,  # [vocab_size, hidden_size]
    targets: Tensor,  # [token]
    bias: Tensor | None = None,
    softcap: float = 0,
) -> tuple[Tensor, Tensor]:
    """Surprisal and entropy in nats, each [token] in fp32."""

    def compute_logits(products: Tensor, token_ids: Tensor | slice) -> Tensor:
        z = products if bias is None else products.add_(bias[token_ids])
        return z.div_(softcap).tanh_().mul_(softcap) if softcap else z

    lses, means = [], []
    for first in range(0, len(weight), SPLIT_SIZE):
        split = slice(first, first + SPLIT_SIZE)
        z = compute_logits((hidden @ weight[split].T).float(), split)
        m_i = z.amax(1)
        p = z.sub_(m_i[:, None]).exp()
        l_i = p.sum(1)
        lses.append(m_i + l_i.log())
        means.append(m_i + torch.linalg.vecdot(p, z) / l_i)
    lse, mean = torch.stack(lses).logsumexp(0), (torch.stack(lses).softmax(0) * torch.stack(means)).sum(0)
    return lse - compute_logits(torch.linalg.vecdot(hidden.float(), weight[targets].float()), targets), lse - mean


@triton.jit
def load_tile(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, shape: tl.tuple, STRIDES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Loads from a tensor descriptor if STRIDES is None, and else from a pointer. Rows past the end are arbitrary."""
    if STRIDES is None:
        return matrix.load([row, column])
    else:
        # Only the tile's base is 64-bit, which leaves the registers to the logits.
        m, k = tl.minimum(tl.arange(0, BLOCK[0]), shape[0] - 1 - row)[:, None], tl.arange(0, BLOCK[1])[None, :]
        matrix += tl.cast(row, tl.int64) * STRIDES[0] + tl.cast(column, tl.int64) * STRIDES[1]
        mask = (k < shape[1] - column) | (shape[1] % BLOCK[1] == 0)
        return tl.load(matrix + (m * STRIDES[0] + k * STRIDES[1]), mask, 0.0)


@triton.jit(do_not_specialize=["num_tokens"])
def surprisal_split_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,  # [token, lse|mean, split]
    num_tokens: tl.tensor,
    HIDDEN_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SPLIT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Programs that run together share 16 tiles of tokens and a few splits, so both stay in the L2 cache.
    num_splits: tl.constexpr = (VOCAB_SIZE + SPLIT_SIZE - 1) // SPLIT_SIZE
    pid = tl.program_id(0)
    tile, split = tl.swizzle2d(pid // num_splits, pid % num_splits, tl.cdiv(num_tokens, BLOCK_M), num_splits, 16)
    state = init_softmax(BLOCK_M)
    for first in range(split * SPLIT_SIZE, tl.minimum((split + 1) * SPLIT_SIZE, VOCAB_SIZE), BLOCK_N):
        z, n = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), first + tl.arange(0, BLOCK_N)[None, :]
        for k in range(0, HIDDEN_SIZE, BLOCK_K):
            h = load_tile(hidden, tile * BLOCK_M, k, (num_tokens, HIDDEN_SIZE), HIDDEN_STRIDES, (BLOCK_M, BLOCK_K))
            w = load_tile(weight, first, k, (VOCAB_SIZE, HIDDEN_SIZE), WEIGHT_STRIDES, (BLOCK_N, BLOCK_K))
            z = tl.dot(h, w.T, z, input_precision="ieee")
        if bias is not None:
            z += tl.load(bias + n, n < VOCAB_SIZE, 0.0).to(tl.float32)
        z = apply_softcap(z, 1.0, SOFTCAP)
        if VOCAB_SIZE % BLOCK_N != 0 and first + BLOCK_N > VOCAB_SIZE:
            z = tl.where(n < VOCAB_SIZE, z, MASK_VALUE)
        state = update_online_softmax(state, z, z, 1.0)
    lse, mean = finalize_softmax(state)
    token = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    partials += token.to(tl.int64) * 2 * num_splits + split
    tl.store(partials, lse, token < num_tokens)
    tl.store(partials + num_splits, mean, token < num_tokens)


@triton.jit(do_not_specialize=["targets", "num_tokens"])
def surprisal_reduce_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,  # [surprisal|entropy, token]
    num_tokens: tl.tensor,
    HIDDEN_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token, n = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64), tl.arange(0, BLOCK_N)[None, :]
    m, state = tl.minimum(token, num_tokens - 1), init_softmax(BLOCK_M)
    for first in range(0, NUM_SPLITS, BLOCK_N):
        pointers, mask = partials + m[:, None] * 2 * NUM_SPLITS + first + n, first + n < NUM_SPLITS
        means = tl.load(pointers + NUM_SPLITS, mask, 0.0)
        state = update_online_softmax(state, tl.load(pointers, mask, MASK_VALUE), means, 1.0)
    lse, mean = finalize_softmax(state)

    target, z = tl.load(targets + m).to(tl.int64), tl.zeros([BLOCK_M], tl.float32)
    for first in range(0, HIDDEN_SIZE, BLOCK_N):
        k = first + n
        h = tl.load(hidden + m[:, None] * HIDDEN_STRIDES[0] + k * HIDDEN_STRIDES[1], k < HIDDEN_SIZE, 0.0)
        w = tl.load(weight + target[:, None] * WEIGHT_STRIDES[0] + k * WEIGHT_STRIDES[1], k < HIDDEN_SIZE, 0.0)
        z += tl.sum(h.to(tl.float32) * w.to(tl.float32), 1)
    if bias is not None:
        z += tl.load(bias + target).to(tl.float32)
    tl.store(out + token, lse - apply_softcap(z, 1.0, SOFTCAP), token < num_tokens)
    tl.store(out + num_tokens + token, lse - mean, token < num_tokens)


def compute_surprisal(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, softcap: float = 0
) -> tuple[Tensor, Tensor]:
    """As `compute_surprisal_reference`."""
    (num_tokens, hidden_size), vocab_size, limits = hidden.shape, len(weight), get_device_limits(hidden.device)
    num_splits, strides = triton.cdiv(vocab_size, SPLIT_SIZE), (hidden.stride(), weight.stride())
    partials = hidden.new_empty(num_tokens, 2, num_splits, dtype=torch.float32)
    out, bias = partials.new_empty(2, num_tokens), bias if bias is None else bias.contiguous()
    operands, operand_strides, block_m, block_k = [hidden, weight], strides, 128, 128 // hidden.itemsize
    is_aligned = all(x.stride(1) == 1 and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0 for x in operands)
    use_tma = limits.capability >= 90 and is_aligned
    # The large tile takes 192 KiB of shared memory, and the small one at most 96 KiB.
    is_large = use_tma and hidden.itemsize == 2 and limits.shared_memory_bytes > 192 << 10
    block_n, num_stages = (256, 4) if is_large else (128, 3)
    if use_tma:
        operands = [TensorDescriptor.from_tensor(x, [n, block_k]) for x, n in ((hidden, block_m), (weight, block_n))]
        operand_strides = None, None
    with torch.cuda.device_of(hidden):  # Triton launches on the thread's current device
        surprisal_split_kernel[(triton.cdiv(num_tokens, block_m) * num_splits,)](
            *(*operands, bias, partials, num_tokens, *operand_strides, vocab_size, hidden_size, softcap, SPLIT_SIZE),
            *(block_m, block_n, block_k),
            num_warps=8,
            num_stages=num_stages,
        )
        surprisal_reduce_kernel[(triton.cdiv(num_tokens, 16),)](
            *(hidden, weight, bias, targets.contiguous(), partials, out, num_tokens, *strides, hidden_size, softcap),
            *(num_splits, 16, 128),
        )
    return out[0], out[1]
