import delegate.gpu.CompatibilityList;
import delegate.gpu.GpuDelegate;
import delegate.gpu.GpuDelegateFactory;
import delegate.gpu.GpuDelegateFactory.Options.GpuBackend;
import org.tensorflow.lite.RuntimeFlavor;

/** Calls the archive's classes as an app would, for the test that has started this JVM. */
public final class Probe {
  private static GpuDelegateFactory factory;

  public static String call(String command) {
    try {
      return String.valueOf(answer(command.split("\n")));
    } catch (RuntimeException error) {
      return error.toString();
    }
  }

  private static Object answer(String[] words) {
    switch (words[0]) {
      case "create":
        GpuDelegateFactory.Options options = new GpuDelegate.Options();
        options.setForceBackend(GpuBackend.valueOf(words[1])).setSerializationParams(words[2], "a");
        if (words.length > 3) {
          options.setPrecisionLossAllowed(true);
        }
        factory = new GpuDelegateFactory(options);
        return factory.create(RuntimeFlavor.APPLICATION).getNativeHandle();
      case "close":
        GpuDelegate made = factory.getDelegate();
        made.close();
        made.close();
        return made.getBackend() + "\n" + made.getReport();
      case "play":
        return factory.create(RuntimeFlavor.SYSTEM);
      default:
        CompatibilityList list = new CompatibilityList();
        if (words[0].equals("closed")) {
          list.close();
        }
        return list.isDelegateSupportedOnThisDevice();
    }
  }
}
