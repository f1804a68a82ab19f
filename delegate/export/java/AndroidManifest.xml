<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="delegate.gpu">
  <uses-sdk android:minSdkVersion="21" android:targetSdkVersion="35" />
  <application>
    <!-- From Android 12 on, an app can open only those of the vendor's libraries that it names. -->
    <uses-native-library android:name="libOpenCL.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-car.so" android:required="false" />
    <uses-native-library android:name="libGLES_mali.so" android:required="false" />
    <uses-native-library android:name="libPVROCL.so" android:required="false" />
  </application>
</manifest>
