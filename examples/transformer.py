"""A small decoder-only transformer, and the helpers that train.py and decode.py share."""

import hashlib
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel

VOCABULARY_SIZE = 64
CONTEXT_LENGTH = 128
HIDDEN_SIZE = 128
HEAD_SIZE = 8
LAYER_COUNT = 2
BATCH_SIZE = 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE)
        self.query, self.key, self.value, self.output = (
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for _ in range(4)
        )
        self.up, self.down = (
            nn.Linear(HIDDEN_SIZE, 4 * HIDDEN_SIZE),
            nn.Linear(4 * HIDDEN_SIZE, HIDDEN_SIZE),
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        normalized_input = self.attention_norm(hidden_states)
        # Under tensor parallelism a rank has only some of the heads.
        query, key, value = (
            layer(normalized_input).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels' gradients vary from run to run.
            head_outputs = nn.functional.scaled_dot_product_attention(
                query, key, value, is_causal=True
            )
        hidden_states = hidden_states + self.output(head_outputs.transpose(1, 2).flatten(2))
        return hidden_states + self.down(nn.functional.gelu(self.up(self.mlp_norm(hidden_states))))


class Transformer(nn.Module):
    """Every instance starts from the same weights."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(CONTEXT_LENGTH, HIDDEN_SIZE))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYER_COUNT)))
        self.head = nn.Sequential(
            nn.LayerNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden_states = self.token_embedding(tokens) + self.position_embedding[: tokens.shape[1]]
        return self.head(self.blocks(hidden_states))


def generate_batch(length: int, seed: int) -> Tensor:
    """Returns sequences of `length` consecutive tokens, each from a random first token."""
    generator = torch.Generator().manual_seed(seed)
    first_tokens = torch.randint(VOCABULARY_SIZE, (BATCH_SIZE, 1), generator=generator)
    return (first_tokens + torch.arange(length)) % VOCABULARY_SIZE


def init_distributed(device_type: str) -> DeviceMesh:
    """Joins the job that torchrun describes: over NCCL for "cuda", and over Gloo for "cpu"."""
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        dist.init_process_group("gloo")
    return init_device_mesh(device_type, (dist.get_world_size(),))


def compute_digest(tensors: Iterable[Tensor]) -> str:
    """Returns a SHA-256 prefix of the tensors' bytes, to compare two runs bit for bit."""
    tensor_bytes = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(tensor_bytes).hexdigest()[:16]
