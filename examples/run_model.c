// Runs a model on each record of a file, through TFLite's C API. docs/export.md shows how to build
// it.
//
//   run_model model.tflite inputs.bin outputs.bin
//
// A record holds the bytes of each input in turn, and gives the bytes of each output.
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// A program that has TFLite's headers includes tensorflow/lite/c/c_api.h in place of these.
typedef struct TfLiteModel TfLiteModel;
typedef struct TfLiteInterpreterOptions TfLiteInterpreterOptions;
typedef struct TfLiteInterpreter TfLiteInterpreter;
typedef struct TfLiteTensor TfLiteTensor;
TfLiteModel* TfLiteModelCreateFromFile(const char* path);
void TfLiteModelDelete(TfLiteModel* model);
TfLiteInterpreterOptions* TfLiteInterpreterOptionsCreate(void);
void TfLiteInterpreterOptionsSetNumThreads(TfLiteInterpreterOptions* options, int32_t threads);
void TfLiteInterpreterOptionsDelete(TfLiteInterpreterOptions* options);
TfLiteInterpreter* TfLiteInterpreterCreate(const TfLiteModel* model,
                                           const TfLiteInterpreterOptions* options);
void TfLiteInterpreterDelete(TfLiteInterpreter* interpreter);
int TfLiteInterpreterAllocateTensors(TfLiteInterpreter* interpreter);
int TfLiteInterpreterInvoke(TfLiteInterpreter* interpreter);
int32_t TfLiteInterpreterGetInputTensorCount(const TfLiteInterpreter* interpreter);
int32_t TfLiteInterpreterGetOutputTensorCount(const TfLiteInterpreter* interpreter);
TfLiteTensor* TfLiteInterpreterGetInputTensor(const TfLiteInterpreter* interpreter, int32_t at);
TfLiteTensor* TfLiteInterpreterGetOutputTensor(const TfLiteInterpreter* interpreter, int32_t at);
size_t TfLiteTensorByteSize(const TfLiteTensor* tensor);
void* TfLiteTensorData(const TfLiteTensor* tensor);

static bool run_record(TfLiteInterpreter* interpreter, FILE* inputs, FILE* outputs) {
  for (int32_t at = 0; at < TfLiteInterpreterGetInputTensorCount(interpreter); at++) {
    TfLiteTensor* tensor = TfLiteInterpreterGetInputTensor(interpreter, at);
    size_t size = TfLiteTensorByteSize(tensor);
    if (fread(TfLiteTensorData(tensor), 1, size, inputs) == size) continue;
    fprintf(stderr, "the file ends within input %d, which has %zu bytes\n", at, size);
    return false;
  }
  if (TfLiteInterpreterInvoke(interpreter) != 0) return false;
  for (int32_t at = 0; at < TfLiteInterpreterGetOutputTensorCount(interpreter); at++) {
    TfLiteTensor* tensor = TfLiteInterpreterGetOutputTensor(interpreter, at);
    size_t size = TfLiteTensorByteSize(tensor);
    if (fwrite(TfLiteTensorData(tensor), 1, size, outputs) != size) return false;
  }
  return true;
}

static bool run_file(TfLiteInterpreter* interpreter, const char* source, const char* target) {
  FILE* inputs = fopen(source, "rb");
  FILE* outputs = inputs ? fopen(target, "wb") : NULL;
  bool is_well = outputs != NULL;
  if (!is_well) perror(inputs ? target : source);
  while (is_well && ungetc(fgetc(inputs), inputs) != EOF) {
    is_well = run_record(interpreter, inputs, outputs);
  }
  if (inputs) fclose(inputs);
  return outputs && fclose(outputs) == 0 && is_well;
}

int main(int count, char** arguments) {
  if (count != 4) return fprintf(stderr, "usage: run_model MODEL INPUTS OUTPUTS\n"), 2;
  TfLiteModel* model = TfLiteModelCreateFromFile(arguments[1]);
  TfLiteInterpreterOptions* options = TfLiteInterpreterOptionsCreate();
  if (options) TfLiteInterpreterOptionsSetNumThreads(options, 4);
  TfLiteInterpreter* interpreter = TfLiteInterpreterCreate(model, options);
  // The library itself says why any of its calls fails.
  bool is_well = interpreter && TfLiteInterpreterAllocateTensors(interpreter) == 0 &&
                 run_file(interpreter, arguments[2], arguments[3]);
  TfLiteInterpreterDelete(interpreter);
  TfLiteInterpreterOptionsDelete(options);
  TfLiteModelDelete(model);
  return is_well ? 0 : 1;
}
