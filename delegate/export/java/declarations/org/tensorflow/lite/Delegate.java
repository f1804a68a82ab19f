package org.tensorflow.lite;

/** Stands in for TFLite's interface while compiling. The app's own TFLite has the real one. */
public interface Delegate extends java.io.Closeable {
  long getNativeHandle();

  @Override
  void close();
}
