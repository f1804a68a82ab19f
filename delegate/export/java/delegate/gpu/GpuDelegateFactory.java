package delegate.gpu;

import org.tensorflow.lite.Delegate;
import org.tensorflow.lite.DelegateFactory;
import org.tensorflow.lite.RuntimeFlavor;

/** Makes a {@link GpuDelegate} for each interpreter whose options it is added to. */
public class GpuDelegateFactory implements DelegateFactory {
  /** The delegate's options. Each setter returns this object, so that calls can be chained. */
  public static class Options {
    /** Accepted as in TFLite. Every kernel was chosen at export, so it changes nothing. */
    public static final int INFERENCE_PREFERENCE_FAST_SINGLE_ANSWER = 0;

    /** Accepted as in TFLite. Every kernel was chosen at export, so it changes nothing. */
    public static final int INFERENCE_PREFERENCE_SUSTAINED_SPEED = 1;

    /** Where the kernels run. */
    public enum GpuBackend {
      /** OpenCL, or else OpenGL ES, or else the CPU. */
      UNSET,
      /** Only OpenCL. */
      OPENCL,
      /** Only OpenGL ES. */
      OPENGL,
      /** Only the library's CPU kernels. */
      CPU,
      /** Whichever of the three is timed as the fastest for the model. */
      AUTO;

      /** Returns the backend's number. The first three are those of TFLite. */
      public int value() {
        return ordinal();
      }
    }

    private boolean precisionLossAllowed = false;
    private boolean quantizedModelsAllowed = true;
    private int inferencePreference = INFERENCE_PREFERENCE_FAST_SINGLE_ANSWER;
    private String serializationDir;
    private String modelToken;
    private GpuBackend forceBackend = GpuBackend.UNSET;

    public Options() {}

    /** Allows float16, if the archive was exported with {@code --fp16}. It is off by default. */
    public Options setPrecisionLossAllowed(boolean precisionLossAllowed) {
      this.precisionLossAllowed = precisionLossAllowed;
      return this;
    }

    /** With false, a partition that has quantized tensors stays with the interpreter. */
    public Options setQuantizedModelsAllowed(boolean quantizedModelsAllowed) {
      this.quantizedModelsAllowed = quantizedModelsAllowed;
      return this;
    }

    public Options setInferencePreference(int preference) {
      this.inferencePreference = preference;
      return this;
    }

    /** Keeps compiled programs and verdicts in a folder, such as the app's code cache. */
    public Options setSerializationParams(String serializationDir, String modelToken) {
      this.serializationDir = serializationDir;
      this.modelToken = modelToken;
      return this;
    }

    /** Chooses the backend. One that is forced never falls back. */
    public Options setForceBackend(GpuBackend forceBackend) {
      this.forceBackend = forceBackend;
      return this;
    }

    public boolean isPrecisionLossAllowed() {
      return precisionLossAllowed;
    }

    public boolean areQuantizedModelsAllowed() {
      return quantizedModelsAllowed;
    }

    public int getInferencePreference() {
      return inferencePreference;
    }

    public String getSerializationDir() {
      return serializationDir;
    }

    public String getModelToken() {
      return modelToken;
    }

    public GpuBackend getForceBackend() {
      return forceBackend;
    }
  }

  private final Options options;
  private volatile GpuDelegate latest;

  public GpuDelegateFactory() {
    this(new Options());
  }

  public GpuDelegateFactory(Options options) {
    this.options = options;
  }

  @Override
  public Delegate create(RuntimeFlavor runtimeFlavor) {
    if (runtimeFlavor == RuntimeFlavor.SYSTEM) {
      throw new UnsupportedOperationException(
          "TFLite in Google Play services takes no outside delegate; bundle TFLite with the app");
    }
    GpuDelegate made = new GpuDelegate(options);
    latest = made;
    return made;
  }

  /** Returns the delegate that was made last, to ask what it runs on, or null if there is none. */
  public GpuDelegate getDelegate() {
    return latest;
  }
}
