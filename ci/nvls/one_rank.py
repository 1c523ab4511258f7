"""Runs one all-reduce on one GPU with the NCCL at the given path, without importing PyTorch."""

import ctypes
import sys

INT32, SUM = 2, 0


def check_status(status: int, function_name: str) -> None:
    if status != 0:
        sys.exit(f"{function_name} failed with {status}")


def main() -> None:
    nccl, cuda = ctypes.CDLL(sys.argv[1]), ctypes.CDLL("libcuda.so.1")
    comm, send_buffer, receive_buffer = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    context, output_value = ctypes.c_void_p(), ctypes.c_int()
    element_count, size_bytes = ctypes.c_size_t(1), ctypes.c_size_t(4)
    check_status(cuda.cuInit(0), "cuInit")
    check_status(
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), "cuDevicePrimaryCtxRetain"
    )
    check_status(cuda.cuCtxSetCurrent(context), "cuCtxSetCurrent")
    check_status(nccl.ncclCommInitAll(ctypes.byref(comm), 1, None), "ncclCommInitAll")
    for buffer in send_buffer, receive_buffer:
        check_status(cuda.cuMemAlloc_v2(ctypes.byref(buffer), size_bytes), "cuMemAlloc")
    check_status(cuda.cuMemsetD32_v2(send_buffer, 42, element_count), "cuMemsetD32")
    check_status(
        nccl.ncclAllReduce(send_buffer, receive_buffer, element_count, INT32, SUM, comm, None),
        "ncclAllReduce",
    )
    check_status(
        cuda.cuMemcpyDtoH_v2(ctypes.byref(output_value), receive_buffer, size_bytes), "cuMemcpyDtoH"
    )
    check_status(nccl.ncclCommDestroy(comm), "ncclCommDestroy")
    print(f"all-reduce gave {output_value.value}")
    # PyTorch calls getenv. os.environ is a copy from before the guard ran.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    is_disabled = getenv(b"TORCH_SYMM_MEM_DISABLE_MULTICAST") == b"1"
    print(f"torch multicast disabled: {int(is_disabled)}")


if __name__ == "__main__":
    main()
