package delegate.gpu;

import delegate.gpu.GpuDelegateFactory.Options.GpuBackend;

/** Asks the drivers themselves, where TFLite's class of this name looks up a list of phones. */
public class CompatibilityList implements AutoCloseable {
  private volatile boolean closed;

  public CompatibilityList() {}

  /** Returns whether a hardware GPU starts, and is not known to be slower than the processor. */
  public boolean isDelegateSupportedOnThisDevice() {
    if (closed) {
      throw new IllegalStateException("the CompatibilityList has been closed");
    }
    return Natives.FAILURE == null && Natives.hasFastGpu();
  }

  /** Returns options that take such a GPU for each model on which it beats the CPU. */
  public GpuDelegate.Options getBestOptionsForThisDevice() {
    GpuDelegate.Options options = new GpuDelegate.Options();
    options.setForceBackend(GpuBackend.AUTO);
    return options;
  }

  @Override
  public void close() {
    closed = true;
  }
}
