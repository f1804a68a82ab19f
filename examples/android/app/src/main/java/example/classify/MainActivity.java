package example.classify;

import android.app.Activity;
import android.content.Intent;
import android.content.res.AssetFileDescriptor;
import android.graphics.Bitmap;
import android.graphics.BitmapFactory;
import android.net.Uri;
import android.os.Bundle;
import android.view.Gravity;
import android.widget.TextView;
import delegate.gpu.GpuDelegateFactory;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Classifies a photo that the user picks, and shows the backend and the time. */
public final class MainActivity extends Activity {
  private final ExecutorService worker = Executors.newSingleThreadExecutor();
  private Classifier classifier; // only the worker uses it
  private TextView text;

  @Override
  protected void onCreate(Bundle state) {
    super.onCreate(state);
    Intent pick = new Intent(Intent.ACTION_GET_CONTENT).setType("image/*");
    text = new TextView(this);
    text.setGravity(Gravity.CENTER);
    text.setText("Tap to pick a photo");
    text.setOnClickListener(view -> startActivityForResult(pick, 0));
    setContentView(text);
  }

  @Override
  protected void onActivityResult(int request, int result, Intent picked) {
    if (result == RESULT_OK) {
      worker.execute(
          () -> {
            String answer = classify(picked.getData());
            runOnUiThread(() -> text.setText(answer));
          });
    }
  }

  private String classify(Uri photo) {
    try (InputStream stream = getContentResolver().openInputStream(photo)) {
      Bitmap whole = BitmapFactory.decodeStream(stream);
      if (whole == null) {
        return "That is not a photo that Android can read";
      }
      if (classifier == null) {
        GpuDelegateFactory.Options options = new GpuDelegateFactory.Options();
        options.setSerializationParams(getCodeCacheDir().getPath(), "classifier");
        classifier = new Classifier(model(), labels(), options);
      }
      int size = classifier.size();
      int[] pixels = new int[size * size];
      Bitmap.createScaledBitmap(whole, size, size, true).getPixels(pixels, 0, size, 0, 0, size, size);
      return classifier.classify(pixels);
    } catch (IOException | RuntimeException error) {
      return error.toString();
    }
  }

  private ByteBuffer model() throws IOException {
    try (AssetFileDescriptor file = getAssets().openFd("model.tflite")) {
      FileChannel channel = new FileInputStream(file.getFileDescriptor()).getChannel();
      return channel.map(FileChannel.MapMode.READ_ONLY, file.getStartOffset(), file.getLength());
    }
  }

  private List<String> labels() throws IOException {
    List<String> labels = new ArrayList<>();
    try (Scanner lines = new Scanner(getAssets().open("labels.txt"), "UTF-8")) {
      while (lines.hasNextLine()) {
        labels.add(lines.nextLine());
      }
    }
    return labels;
  }

  @Override
  protected void onDestroy() {
    worker.execute(
        () -> {
          if (classifier != null) {
            classifier.close();
          }
        });
    worker.shutdown();
    super.onDestroy();
  }
}
