package example.classify;

import delegate.gpu.GpuDelegate;
import delegate.gpu.GpuDelegateFactory;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.Locale;
import org.tensorflow.lite.DataType;
import org.tensorflow.lite.InterpreterApi;
import org.tensorflow.lite.Tensor;

/** An image classifier whose input is uint8, or floats from -1 to 1. It needs nothing of Android. */
public final class Classifier implements AutoCloseable {
  private final GpuDelegateFactory factory;
  private final InterpreterApi interpreter;
  private final List<String> labels;

  /** Making one compiles the GPU's kernels, unless the cache has them, so keep off the UI thread. */
  public Classifier(ByteBuffer model, List<String> labels, GpuDelegateFactory.Options options) {
    this.labels = labels;
    factory = new GpuDelegateFactory(options);
    InterpreterApi.Options settings = new InterpreterApi.Options().addDelegateFactory(factory);
    interpreter = InterpreterApi.create(model, settings.setNumThreads(4));
  }

  /** Returns the width and the height of the photos that it takes. */
  public int size() {
    return interpreter.getInputTensor(0).shape()[1];
  }

  /** Returns the label, the backend and the time, and then why that backend was chosen. */
  public String classify(int[] pixels) {
    Tensor input = interpreter.getInputTensor(0);
    Tensor output = interpreter.getOutputTensor(0);
    ByteBuffer photo = bufferFor(input);
    ByteBuffer scores = bufferFor(output);
    for (int pixel : pixels) {
      for (int shift = 16; shift >= 0; shift -= 8) {
        int value = pixel >> shift & 255;
        if (input.dataType() == DataType.FLOAT32) {
          photo.putFloat(value / 127.5f - 1);
        } else {
          photo.put((byte) value);
        }
      }
    }
    long start = System.nanoTime();
    interpreter.run(photo, scores);
    double milliseconds = (System.nanoTime() - start) / 1e6;
    int best = 0;
    for (int at = 1; at < output.numElements(); at++) {
      best = score(output, scores, at) > score(output, scores, best) ? at : best;
    }
    GpuDelegate gpu = factory.getDelegate();
    String form = "%s%n%s, %.1f ms%n%n%s";
    return String.format(
        Locale.ROOT, form, labels.get(best), gpu.getBackend(), milliseconds, gpu.getReport());
  }

  private static ByteBuffer bufferFor(Tensor tensor) {
    if (tensor.dataType() != DataType.FLOAT32 && tensor.dataType() != DataType.UINT8) {
      throw new IllegalArgumentException("this example takes a float32 or a uint8 model");
    }
    return ByteBuffer.allocateDirect(tensor.numBytes()).order(ByteOrder.nativeOrder());
  }

  private static float score(Tensor output, ByteBuffer scores, int at) {
    return output.dataType() == DataType.FLOAT32 ? scores.getFloat(4 * at) : scores.get(at) & 255;
  }

  /** The interpreter closes the delegate that it has had the factory make. */
  @Override
  public void close() {
    interpreter.close();
  }
}
