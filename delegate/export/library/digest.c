#include "digest.h"

static const uint64_t GOLDEN = 0x9E3779B97F4A7C15, ODD = 0xD6E8FEB86659FD93;

// Every step can be undone, so a change to one word always changes the digest.
static uint64_t mix(uint64_t word) {
  word = (word ^ word >> 32) * ODD;
  word = (word ^ word >> 32) * ODD;
  return word ^ word >> 32;
}

void digest_number(Digest* digest, int64_t number) {
  *digest = mix(*digest + (uint64_t)number + GOLDEN);
}

// The words are mixed with their positions and then summed, so none waits for the one before.
void digest_bytes(Digest* digest, const void* bytes, size_t nbytes) {
  uint64_t sum = 0, position = 0, word;
  size_t at = 0;
  for (; at + sizeof word <= nbytes; at += sizeof word) {
    __builtin_memcpy(&word, (const uint8_t*)bytes + at, sizeof word);
    sum += mix(word + (position += GOLDEN));
  }
  if (at < nbytes) {
    word = 0;
    memcpy(&word, (const uint8_t*)bytes + at, nbytes - at);
    sum += mix(word + position + GOLDEN);
  }
  digest_number(digest, (int64_t)nbytes);
  digest_number(digest, (int64_t)sum);
}
