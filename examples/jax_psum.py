"""Sums an array over JAX processes that have a GPU each. torchrun only starts them.

torchrun --nproc-per-node gpu jax_psum.py
"""

import os

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
jax.distributed.initialize(
    # torchrun itself listens on MASTER_PORT.
    coordinator_address=f"{os.environ['MASTER_ADDR']}:{int(os.environ['MASTER_PORT']) + 1}",
    num_processes=world_size,
    process_id=rank,
    local_device_ids=int(os.environ["LOCAL_RANK"]),
    cluster_detection_method="deactivate",
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "ranks")
rank_partition = PartitionSpec("ranks")


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=rank_partition, out_specs=PartitionSpec())
def sum_rows(row: jax.Array) -> jax.Array:
    return jax.lax.psum(row[0], "ranks")


rows = np.random.default_rng(0).integers(1000, size=(world_size, 1 << 18), dtype=np.int32)
sharding = NamedSharding(mesh, rank_partition)
sharded_rows = jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)
np.testing.assert_array_equal(sum_rows(sharded_rows).block_until_ready(), rows.sum(0))
print(f"rank {rank}: the psum over {world_size} {jax.default_backend()} devices is correct")
jax.distributed.shutdown()
