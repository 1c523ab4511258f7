#!/usr/bin/env python3
"""Writes samples of a language model's weights, gradients and activations as raw files.

The files are little-endian arrays named KIND.TYPE, the input of `cargo bench -p rustnet-codec`.
Needs PyTorch and Transformers, and runs on one CPU thread.

The default model is SmolLM2-135M-Instruct by Hugging Face (Allal et al., 2025), under Apache-2.0.
The input text is the Python language reference that ships with the interpreter.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FILE_BYTES = 8 << 20
SEGMENT_BYTES = 256 << 10
RANK_COUNT = 4
TOKENS_PER_RANK = 256
# Training in fp16 scales the loss, so that gradients do not underflow.
FP16_LOSS_SCALE = 1024.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def flatten_tensors(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def sample_segments(flat_tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns FILE_BYTES of `dtype`: a contiguous segment from each equal part of `flat_tensor`."""
    segment_length = SEGMENT_BYTES // dtype.itemsize
    tensor_slices = flat_tensor.tensor_split(
        min(FILE_BYTES // SEGMENT_BYTES, len(flat_tensor) // segment_length)
    )
    generator = random.Random(0)
    segments = []
    for tensor_slice in tensor_slices:
        start_index = generator.randint(0, len(tensor_slice) - segment_length)
        segments.append(tensor_slice[start_index : start_index + segment_length])
    return torch.cat(segments).to(dtype)


def write_tensor(path: Path, flat_tensor: torch.Tensor) -> None:
    path.write_bytes(flat_tensor.contiguous().view(torch.uint8).numpy().tobytes())


def run_backward(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns the layers' gradients, the input embedding's gradient, and the hidden states."""
    model.zero_grad()
    embedding = model.get_input_embeddings().weight
    # A separate copy keeps the dense gradient of a tied output layer out of the embedding's.
    untied_embedding = embedding.detach().clone().requires_grad_()
    outputs = model(
        inputs_embeds=torch.nn.functional.embedding(tokens, untied_embedding),
        labels=tokens,
        output_hidden_states=True,
    )
    outputs.loss.backward()
    return (
        flatten_tensors([parameter.grad for parameter in get_layer_parameters(model)]),
        flatten_tensors([untied_embedding.grad]),
        flatten_tensors(list(outputs.hidden_states)),
    )


def get_layer_parameters(model: Any) -> list[torch.Tensor]:
    modules = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    return [
        parameter
        for module in modules
        for parameter in module.parameters(recurse=False)
        if parameter is not model.get_input_embeddings().weight
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    output_directory: Path = arguments.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).float().eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = sorted(topics.values(), key=len, reverse=True)[:RANK_COUNT]
    batches = [
        tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS_PER_RANK).input_ids
        for text in texts
    ]
    gradients, embedding_gradients, activations = zip(
        *(run_backward(model, tokens) for tokens in batches), strict=True
    )
    weights = flatten_tensors(get_layer_parameters(model))

    for suffix, dtype in DTYPES.items():
        loss_scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
        rank_gradients = [
            sample_segments(flat_tensor * loss_scale, dtype) for flat_tensor in gradients
        ]
        samples = {
            "weights": sample_segments(weights, dtype),
            "activations": sample_segments(torch.cat(activations), dtype),
            "gradients": rank_gradients[0],
            # A ring all-reduce rounds to the tensor's type after each addition.
            "gradient-sums": sum(rank_gradients[1:], rank_gradients[0]),
            "embedding-gradients": sample_segments(embedding_gradients[0] * loss_scale, dtype),
        }
        for tensor_kind, flat_tensor in samples.items():
            write_tensor(output_directory / f"{tensor_kind}.{suffix}", flat_tensor)

    # fp8 tensors are scaled to the type's range, here once for each segment.
    segments = sample_segments(weights, torch.float32).view(-1, SEGMENT_BYTES // 4)
    scaled_segments = segments * (448 / segments.abs().amax(dim=1, keepdim=True))
    write_tensor(output_directory / "weights.fp8", scaled_segments.to(torch.float8_e4m3fn))


if __name__ == "__main__":
    main()
