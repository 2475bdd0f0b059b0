"""Failovers, with what has to be done before and after each.

A clean one loses nothing. A guarded one loses commits that callers have seen, but the primary
has held the streams back. After either, no consumer may be told that its position is lost. A
lossy one also drops commits that the mirror has applied. The mirror must then be told, and load
again, or the next comparison finds rows in it that the source never had.
"""

import itertools

import trio

from . import checks

# A load of the whole mirror may fall within this.
_PATIENCE = 120

LOSSY, CLEAN, GUARDED = KINDS = "lossy_failover", "clean_failover", "guarded_failover"


class Failovers:
    def __init__(self, site, proxy, consumers, migrations, sink, folder, record):
        self.site, self.proxy, self.consumers, self.sink = site, proxy, consumers, sink
        self.migrations, self.record = migrations, record
        self._kinds = itertools.cycle(KINDS)
        self.kind = None
        self._alarms = folder / "alarms"  # The consumers add a line for each PositionLostError.
        self._alarms.touch()
        self._excused = 0

    async def prepare(self):
        self.kind = next(self._kinds)
        self.expect_no_alarm()
        with trio.fail_after(_PATIENCE):
            # A load would heal whatever an earlier fault did to the mirror, so look first.
            await checks.compare_mirror(self.site, self.sink, self.record)
            # Loads keep the copier's slot back, and a slot that is behind is not synced.
            await self.migrations.while_paused(self.site.add_standby)

    async def strike(self, length, chance):
        site = self.site
        self.record.faults[self.kind] += 1
        with trio.fail_after(_PATIENCE):
            if self.kind == CLEAN:
                await site.stop_cleanly()
            else:
                await site.crash_ahead_of_standby(length, mirror_ahead=self.kind == LOSSY)
        if 0.25 < chance < 0.75:  # It comes back with a stored checkpoint, not a live stream's.
            self.consumers["mirror"].process.kill()
        if chance < 0.5:  # The consumers arrive before the promotion.
            self.proxy.point_at(site.standby.conninfo)
            await trio.sleep(length / 2)
        await site.promote()
        await trio.sleep(length / 4)
        self.proxy.point_at(site.conninfo)

    async def settle(self):
        lost = await self.site.write_off()
        await self.migrations.while_paused(
            checks.wait_for_consumers, self.site, self.record, _PATIENCE
        )
        if self.kind == CLEAN:
            self.record.expect(not lost, f"a clean failover lost {lost} entries")
        else:
            self.record.losses["entries lost in failovers"] += lost
        if self.kind == LOSSY:
            alarms = self._alarms.read_text().splitlines()
            told = [alarm.split()[0] for alarm in alarms[self._excused :]]
            self._excused = len(alarms)
            self.record.losses.update(f"positions lost by the {consumer}" for consumer in told)
            self.record.expect("mirror" in told, "the mirror was not told of a lossy failover")

    def expect_no_alarm(self):
        alarms = self._alarms.read_text().splitlines()
        for alarm in alarms[self._excused :]:
            self.record.violation(f"nothing was lost, yet the {alarm}")
        self._excused = len(alarms)
