// The C API's view of a TfLiteTensor.
#include "../tflite.h"

EXPORTED int TfLiteTensorType(const HostTensor* self) { return self->type; }

EXPORTED int32_t TfLiteTensorNumDims(const HostTensor* self) { return self->dims->size; }

EXPORTED int32_t TfLiteTensorDim(const HostTensor* self, int32_t axis) {
  return axis >= 0 && axis < self->dims->size ? self->dims->data[axis] : -1;
}

EXPORTED size_t TfLiteTensorByteSize(const HostTensor* self) { return self->bytes; }

EXPORTED void* TfLiteTensorData(const HostTensor* self) { return self->data; }

EXPORTED const char* TfLiteTensorName(const HostTensor* self) { return self->name; }

EXPORTED QuantizationParams TfLiteTensorQuantizationParams(const HostTensor* self) {
  return self->params;
}

static Status copy(const HostTensor* self, void* target, const void* source, size_t nbytes) {
  if (nbytes != self->bytes || (nbytes && !(target && source))) return STATUS_ERROR;
  if (nbytes) memmove(target, source, nbytes);
  return STATUS_OK;
}

EXPORTED Status TfLiteTensorCopyFromBuffer(HostTensor* self, const void* source, size_t nbytes) {
  return copy(self, self->allocation_type == CONSTANT_MEMORY ? NULL : self->data, source, nbytes);
}

EXPORTED Status TfLiteTensorCopyToBuffer(const HostTensor* self, void* target, size_t nbytes) {
  return copy(self, target, self->data, nbytes);
}
