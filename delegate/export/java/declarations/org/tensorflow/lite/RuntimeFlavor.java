package org.tensorflow.lite;

/** Stands in for TFLite's enum while compiling. The app's own TFLite has the real one. */
public enum RuntimeFlavor {
  APPLICATION,
  SYSTEM
}
