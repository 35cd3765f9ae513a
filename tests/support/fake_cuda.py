"""The few functions of NVIDIA's driver library that trtkit calls."""

from types import SimpleNamespace


def fake_cuda(status=0, gpus=(("NVIDIA H100", 9, 0),), release=13000):
    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDriverGetVersion=lambda out: answer(out, release),
        cuDeviceGetCount=lambda out: answer(out, len(gpus)),
        cuDeviceGet=answer,
        cuDeviceGetName=lambda out, size, device: setattr(out, "value", gpus[device.value][0].encode()),
        cuDeviceTotalMem_v2=lambda out, device: answer(out, 80 * 2**30),
        cuDeviceGetAttribute=lambda out, attribute, device: answer(out, gpus[device.value][{75: 1, 76: 2}[attribute]]),
    )
