// Runs a chain of steps band by band, as bands.py plans it. runtime.cpp includes this.
#pragma once

// The number of bands that suits the cache and that the team can share evenly, or else zero.
i64 count_bands(const Bands& bands, i64 threads) {
  i64 found = 0;
  for (i64 count = threads; count <= bands.finest && found < bands.fewest; ++count) {
    if ((count % threads == 0 || count >= 8 * threads) && bands.finest % count == 0) found = count;
  }
  return found;
}

// A step with a lag follows that many bands behind, so that those on each side are ready. Where one
// of these is another thread's, the band waits for a later round.
void run_bands(const Program& program, const Team& team, i64 first, i64 count, const Place& place) {
  const Step* const steps = program.steps + first;
  const Bands& chain = steps->bands;
  const auto cuts_image = [&](i64 band) { return band * chain.images % count != 0; };
  const i64 longest = cuts_image(1) ? steps[chain.steps - 1].bands.lag : 0;
  const Range mine = team.share(count);
  const Range safe{mine.begin - (cuts_image(mine.begin) ? 0 : longest),
                   mine.end + (cuts_image(mine.end) ? 0 : longest)};
  const bool timed = program.timings && team.rank == 0;
  const auto meet = [&] {
    const i64 start = timed ? now() : 0;
    team.barrier();
    if (timed) note_time(program.timings[first + chain.steps - 1], start, 0);
  };
  for (i64 round = 0; round <= longest; ++round) {
    meet();
    for (i64 front = mine.begin; front < mine.end + longest; ++front) {
      for (i64 i = 0; i < chain.steps; ++i) {
        const i64 lag = smaller(steps[i].bands.lag, longest), band = front - lag;
        const i64 margin = smaller(band - safe.begin, safe.end - 1 - band);
        if (band < mine.begin || band >= mine.end || larger(lag - margin, i64(0)) != round) continue;
        const i64 start = timed ? now() : 0;
        call(program, team.band(band, count), steps[i], place);
        if (timed) note_time(program.timings[first + i], start, band == 0);
      }
    }
  }
  meet();
}
