package delegate.gpu;

import delegate.gpu.GpuDelegateFactory.Options.GpuBackend;
import java.nio.charset.StandardCharsets;
import org.tensorflow.lite.Delegate;

/** A delegate for the models that this archive was exported from. Any thread may use it. */
public class GpuDelegate implements Delegate {
  /** The same options, under the other name that TFLite gives them. */
  public static class Options extends GpuDelegateFactory.Options {}

  private long handle;
  private GpuBackend backend = GpuBackend.UNSET;
  private String report = "";

  public GpuDelegate() {
    this(new GpuDelegateFactory.Options());
  }

  /** If a forced backend is not available, the interpreter that is given this one throws. */
  public GpuDelegate(GpuDelegateFactory.Options options) {
    if (Natives.FAILURE != null) {
      throw new IllegalStateException(
          "the delegate's library needs a 64-bit process; ask CompatibilityList first",
          Natives.FAILURE);
    }
    String entries =
        entry("backend", options.getForceBackend().value())
            + entry("precision_loss_allowed", options.isPrecisionLossAllowed())
            + entry("quantized_models_allowed", options.areQuantizedModelsAllowed())
            + entry("inference_preference", options.getInferencePreference())
            + entry("serialization_dir", options.getSerializationDir())
            + entry("model_token", options.getModelToken());
    handle = Natives.create(entries.getBytes(StandardCharsets.UTF_8));
    if (handle == 0) {
      throw new OutOfMemoryError("there is not enough memory for the delegate");
    }
  }

  private static String entry(String key, Object value) {
    if (value != null && value.toString().indexOf('\0') >= 0) {
      throw new IllegalArgumentException(key + " must not have a NUL character");
    }
    return value == null ? "" : key + '\0' + value + '\0';
  }

  @Override
  public synchronized long getNativeHandle() {
    return handle;
  }

  /** Returns what the largest partition runs on, or {@code UNSET} while none has a device. */
  public synchronized GpuBackend getBackend() {
    if (handle != 0) {
      backend = GpuBackend.values()[Natives.backend(handle)];
    }
    return backend;
  }

  /** Returns a line for each device that was passed over, with the reason, and for each in use. */
  public synchronized String getReport() {
    if (handle != 0) {
      report = new String(Natives.report(handle), StandardCharsets.UTF_8);
    }
    return report;
  }

  /** Frees the delegate. Its backend and its report can still be read. */
  @Override
  public synchronized void close() {
    if (handle != 0) {
      getBackend();
      getReport();
      Natives.delete(handle);
      handle = 0;
    }
  }
}
