// Shows librustnet.so, and it alone, a machine with two GPUs whose multicast bind fails.
//
// Built with -DPRELOAD, this diverts the plugin's dlopen of the driver to $BROKEN_FABRIC. Built
// without, it is that library: it answers the calls below, and the real driver answers the rest.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef PRELOAD

void *dlopen(const char *name, int flags) {
    void *(*libc_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    Dl_info caller_info;
    if (name && !strcmp(name, "libcuda.so.1") && dladdr(__builtin_return_address(0), &caller_info) &&
        strstr(caller_info.dli_fname, "librustnet"))
        return libc_dlopen(getenv("BROKEN_FABRIC"), flags & ~RTLD_NOLOAD);
    return libc_dlopen(name, flags);
}

#else

enum { MULTICAST_SUPPORTED = 132, INVALID_VALUE = 1, MOCK_MULTICAST_HANDLE = 0x5a5a };

#define DRIVER_SYMBOL(name) ((__typeof__(name) *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

// Both GPUs are really the first.
int cuDeviceGetCount(int *device_count) {
    int status = DRIVER_SYMBOL(cuDeviceGetCount)(device_count);
    *device_count = 2;
    return status;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 1;
    return attribute == MULTICAST_SUPPORTED ? 0 : DRIVER_SYMBOL(cuDeviceGetAttribute)(value, attribute, 0);
}

int cuDeviceGetPCIBusId(char *id, int len, int device) { return DRIVER_SYMBOL(cuDeviceGetPCIBusId)(id, len, 0); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return DRIVER_SYMBOL(cuDevicePrimaryCtxRetain)(context, 0); }
int cuDevicePrimaryCtxRelease_v2(int device) { return DRIVER_SYMBOL(cuDevicePrimaryCtxRelease_v2)(0); }
int cuMemRelease(uint64_t handle) { return handle == MOCK_MULTICAST_HANDLE ? 0 : DRIVER_SYMBOL(cuMemRelease)(handle); }

int cuMulticastGetGranularity(size_t *len, void *properties, int granularity_option) { return *len = 2 << 20, 0; }
int cuMulticastCreate(uint64_t *handle, void *properties) { return *handle = MOCK_MULTICAST_HANDLE, 0; }
int cuMulticastAddDevice(uint64_t handle, int device) { return 0; }
int cuMulticastBindMem(void) { return INVALID_VALUE; }

#endif
