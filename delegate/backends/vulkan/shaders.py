"""Makes shader modules without the checks that wgpu adds for a web page's untrusted code.

On Mali they cost five instructions a load. Our kernels keep within their buffers and always end, as
they must on every other API. wgpu's C library can leave the checks out, but its Python cannot.
"""

from typing import Any

from wgpu.backends.wgpu_native import _api as api

NO_CHECKS = 0


def shader_module(gpu: Any, code: str) -> Any:
    if not hasattr(api.libf, "wgpuDeviceCreateShaderModuleTrusted"):  # an older wgpu
        return gpu.create_shader_module(code=code)
    text = api.ffi.new("char[]", code.encode())
    source = api.ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = api.lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = text, len(text) - 1
    descriptor = api.ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = api.ffi.cast("WGPUChainedStruct *", source)
    made = api.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, NO_CHECKS)
    return api.GPUShaderModule("", made, gpu)
