plugins {
    id("com.android.application") version "8.7.3"
}

android {
    namespace = "example.classify"
    compileSdk = 35
    defaultConfig {
        minSdk = 24
        targetSdk = 35
        ndk.abiFilters += listOf("arm64-v8a", "x86_64")
    }
    androidResources.noCompress += "tflite"
}

dependencies {
    implementation("com.google.ai.edge.litert:litert:1.4.0")
    implementation(files("libs/model.aar"))
}
