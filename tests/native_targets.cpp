// The Arm process of native_targets.py. Each line names a function, eight arguments and a library.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

using i64 = int64_t;
using Function = i64 (*)(i64, i64, i64, i64, i64, i64, i64, i64);

struct Piece {
  void (*take)(i64, i64, void*);
  i64 begin, end;
  void* data;
  pthread_t thread;

  static void* run(void* self) {
    const Piece& piece = *(Piece*)self;
    piece.take(piece.begin, piece.end, piece.data);
    return nullptr;
  }
};

// In place of PyTorch's, with a thread for each grain.
int parallel_for(i64 begin, i64 end, i64 grain, void (*take)(i64, i64, void*), void* data) {
  Piece pieces[(end - begin) / grain];
  for (Piece& piece : pieces) {
    piece = {take, begin, begin + grain, data};
    begin += grain;
    pthread_create(&piece.thread, nullptr, Piece::run, &piece);
  }
  for (Piece& piece : pieces) pthread_join(piece.thread, nullptr);
  return 0;
}

int main(int, char** words) {
  const int file = open(words[1], O_RDWR);
  void* memory = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  printf("%ld %ld\n", i64(memory), i64(parallel_for));
  char name[100], path[4096];
  i64 a[8];
  while (fflush(stdout), scanf("%99s", name) == 1) {
    for (i64& argument : a) scanf("%ld", &argument);
    scanf(" %4095[^\n]", path);
    void* library = dlopen(path, RTLD_NOW);
    const auto function = Function(library ? dlsym(library, name) : nullptr);
    if (!function) return fputs(dlerror(), stderr), 1;
    printf("%ld\n", function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]));
  }
}
