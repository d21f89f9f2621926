/* The few calls of libcuda that the RDMA link makes. Built with the real cuda.h where there is one, which then
   checks these signatures and gives the calls their versioned names. */
#include <fcntl.h>
#include <stddef.h>

#ifdef WITH_HEADER
#include <cuda.h>
#else
typedef int CUresult, CUdevice, CUdevice_attribute, CUmemRangeHandleType;
typedef int CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext;
#define cuCtxPushCurrent cuCtxPushCurrent_v2
#define cuCtxPopCurrent cuCtxPopCurrent_v2
#define cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2
#endif

#define CONTEXT ((CUcontext)0x7f0012345678)
enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };

long long attributes[256], retained, pushed, flushes, exported_address, exported_size;

CUresult cuInit(unsigned int flags) { return flags ? INVALID_VALUE : 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return ordinal > 1 ? INVALID_DEVICE : 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = attributes[which]; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = CONTEXT; retained++; return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { retained--; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { pushed++; return context == CONTEXT ? 0 : INVALID_CONTEXT; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = CONTEXT; pushed--; return 0; }

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
    if (!pushed) return INVALID_CONTEXT;
    if (target != 0 || scope != 100) return INVALID_VALUE;
    flushes++;
    return 0;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    if (!pushed) return INVALID_CONTEXT;
    if (type != 1 || flags) return INVALID_VALUE;
    exported_address = address;
    exported_size = size;
    *(int *)handle = open("/dev/null", O_RDONLY);
    return 0;
}
