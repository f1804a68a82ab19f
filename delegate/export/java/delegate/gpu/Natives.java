package delegate.gpu;

/** The exported library's functions, which library/java/natives.c defines. */
final class Natives {
  /** Why the library did not load, as in a 32-bit process, or else null. */
  static final UnsatisfiedLinkError FAILURE = load();

  private Natives() {}

  private static UnsatisfiedLinkError load() {
    try {
      System.loadLibrary("delegate_gpu");
      return null;
    } catch (UnsatisfiedLinkError error) {
      return error;
    }
  }

  static native long create(byte[] entries);

  static native void delete(long handle);

  static native int backend(long handle);

  static native byte[] report(long handle);

  static native boolean hasFastGpu();
}
