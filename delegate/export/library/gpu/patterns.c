#include "patterns.h"

typedef struct {
  const char* start;  // of the text
  bool ignores_case;
} Search;

static bool is_digit(char x) { return '0' <= x && x <= '9'; }

static char lower(char x) { return 'A' <= x && x <= 'Z' ? (char)(x - 'A' + 'a') : x; }

static bool is_word(char x) {
  return is_digit(x) || x == '_' || ('a' <= lower(x) && lower(x) <= 'z');
}

// The end of an item that is not a whole group.
static const char* past(const char* item) {
  return *item == '[' ? strchr(item, ']') + 1 : item + 1 + (*item == '\\');
}

// The `|` or the `)` that ends an alternative, or the end of the pattern.
static const char* end_of_alternative(const char* pattern) {
  for (int depth = 0; *pattern; pattern = past(pattern)) {
    if (!depth && (*pattern == '|' || *pattern == ')')) break;
    depth += (*pattern == '(') - (*pattern == ')');
  }
  return pattern;
}

static bool takes(const Search* search, const char* item, char x) {
  if (!x || *item == '.') return x;
  if (*item == '\\') {
    char kind = item[1];
    return kind == 'd'   ? is_digit(x)
           : kind == 'D' ? !is_digit(x)
           : kind == 'S' ? x > ' '
                         : x == kind;
  }
  if (*item != '[') return search->ignores_case ? lower(x) == lower(*item) : x == *item;
  for (item++; *item != ']'; item++) {
    bool is_range = item[1] == '-';
    if (is_range ? item[0] <= x && x <= item[2] : takes(search, item, x)) return true;
    item += 2 * is_range;
  }
  return false;
}

static bool matches_any(const Search* search, const char* alternatives, const char* text);

// No group repeats, so the rest of a pattern is all that has to match after one.
static bool matches(const Search* search, const char* pattern, const char* text) {
  while (*pattern == '|' || *pattern == ')') {
    pattern = *pattern == '|' ? end_of_alternative(pattern + 1) : pattern + 1;
  }
  if (!*pattern) return true;
  const char* rest = past(pattern);
  bool is_first = text == search->start;
  if (*pattern == '(') return matches_any(search, rest, text);
  if (*pattern == '^') return is_first && matches(search, rest, text);
  if (*pattern == '\\' && pattern[1] == 'b') {
    return (!is_first && is_word(text[-1])) != is_word(*text) && matches(search, rest, text);
  }
  int64_t least = 1, most = 1;
  if (*rest == '{') {
    least = most = strtoll(rest + 1, NULL, 10);
    rest = strchr(rest, '}') + 1;
  } else if (*rest == '*' || *rest == '?') {
    least = 0;
    most = *rest++ == '*' ? INT64_MAX : 1;
  }
  for (int64_t count = 0;; count++) {
    if (count >= least && matches(search, rest, text + count)) return true;
    if (count == most || !takes(search, pattern, text[count])) return false;
  }
}

static bool matches_any(const Search* search, const char* alternatives, const char* text) {
  while (!matches(search, alternatives, text)) {
    alternatives = end_of_alternative(alternatives);
    if (*alternatives++ != '|') return false;
  }
  return true;
}

bool is_found(const char* pattern, const char* text) {
  static const char ANY_CASE[] = "(?i)";
  Search search = {text, strstr(pattern, ANY_CASE) == pattern};
  if (search.ignores_case) pattern += strlen(ANY_CASE);
  while (!matches_any(&search, pattern, text)) {
    if (!*text++) return false;
  }
  return true;
}
