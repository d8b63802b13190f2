// What a DLL needs beside the imports in this folder, when it is linked without a C library.
double ldexp(double, int);
float _hypotf(float, float);

int DllMainCRTStartup(void) { return 1; }
float ldexpf(float x, int n) { return ldexp(x, n); }
float hypotf(float x, float y) { return _hypotf(x, y); }
