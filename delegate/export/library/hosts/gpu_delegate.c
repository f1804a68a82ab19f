// The C functions of TFLite's own GPU delegate.
#include "../delegate.h"

typedef struct {
  int32_t is_precision_loss_allowed, inference_preference, priorities[3];
  int64_t experimental_flags;
  int32_t max_delegated_partitions;
  const char *serialization_dir, *model_token;
} GpuDelegateOptions;

EXPORTED GpuDelegateOptions TfLiteGpuDelegateOptionsV2Default(void) {
  return (GpuDelegateOptions){.is_precision_loss_allowed = -1,
                              .priorities = {MAX_PRECISION},
                              .experimental_flags = ENABLE_QUANT,
                              .max_delegated_partitions = 1};
}

// Apps do not expect null, as the stock delegate fails only when it is applied.
EXPORTED HostDelegate* TfLiteGpuDelegateV2Create(const GpuDelegateOptions* given) {
  GpuDelegateOptions own = given ? *given : TfLiteGpuDelegateOptionsV2Default();
  StockSettings stock = {own.is_precision_loss_allowed,
                         {own.priorities[0], own.priorities[1], own.priorities[2]},
                         own.experimental_flags};
  // The stock delegate reads the priorities only if this leaves it to them.
  if (stock.is_precision_loss_allowed != -1) {
    stock = (StockSettings){stock.is_precision_loss_allowed, {MAX_PRECISION}, stock.flags};
  }
  Options options = default_options();
  options.max_delegated_partitions =
      own.max_delegated_partitions > 1 ? own.max_delegated_partitions : 1;
  Problem problem;
  bool is_valid = apply_stock_settings(&options, &stock, &problem) &&
                  set_serialization(&options, own.serialization_dir, own.model_token, &problem);
  return new_delegate(&options, is_valid ? NULL : &problem);
}

EXPORTED void TfLiteGpuDelegateV2Delete(HostDelegate* delegate) { release_delegate(delegate); }
