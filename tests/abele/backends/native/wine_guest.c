// The Windows process of test_wine.py, which speaks as tests/native_targets.cpp does.
// It declares what it calls, so that Zig need not build a C library for it.
typedef long long i64;
typedef i64 (*Function)(i64, i64, i64, i64, i64, i64, i64, i64);

void* CreateFileA(const char*, unsigned, unsigned, void*, unsigned, unsigned, void*);
void* CreateFileMappingA(void*, void*, unsigned, unsigned, unsigned, void*);
void* MapViewOfFile(void*, unsigned, unsigned, unsigned, i64);
void* CreateThread(void*, i64, unsigned (*)(void*), void*, unsigned, void*);
unsigned WaitForSingleObject(void*, unsigned);
void* LoadLibraryA(const char*);
Function GetProcAddress(void*, const char*);
void ExitProcess(unsigned);
int scanf(const char*, ...), printf(const char*, ...), fflush(void*);

typedef struct {
  void (*take)(i64, i64, void*);
  i64 begin, end;
  void *data, *thread;
} Piece;

static unsigned run(void* self) {
  const Piece* piece = self;
  piece->take(piece->begin, piece->end, piece->data);
  return 0;
}

// In place of PyTorch's, with a thread for each grain. Each has Windows' usual stack of 1 MB.
static int parallel_for(i64 begin, i64 end, i64 grain, void (*take)(i64, i64, void*), void* data) {
  Piece pieces[16];
  const int count = (end - begin) / grain;
  for (int i = 0; i < count; ++i, begin += grain) {
    pieces[i] = (Piece){take, begin, begin + grain, data};
    pieces[i].thread = CreateThread(0, 1 << 20, run, pieces + i, 0x10000, 0);
  }
  for (int i = 0; i < count; ++i) WaitForSingleObject(pieces[i].thread, -1);
  return 0;
}

void mainCRTStartup(void) {
  enum { kReadAndWrite = 3, kExisting = 3, kWritablePages = 4, kWritableView = 2 };
  void* file = CreateFileA("memory", 0xC0000000, kReadAndWrite, 0, kExisting, 0, 0);
  void* mapping = CreateFileMappingA(file, 0, kWritablePages, 0, 0, 0);
  printf("%lld %lld\n", (i64)MapViewOfFile(mapping, kWritableView, 0, 0, 0), (i64)parallel_for);
  static char name[100], path[4096];
  i64 a[8];
  while (fflush(0), scanf("%99s", name) == 1) {
    for (int i = 0; i < 8; ++i) scanf("%lld", a + i);
    scanf(" %4095[^\n]", path);
    void* library = LoadLibraryA(path);
    if (!library) ExitProcess(1);
    printf("%lld\n", GetProcAddress(library, name)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]));
  }
  ExitProcess(0);
}
