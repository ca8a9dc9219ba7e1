/* Files of settings, suppressions and replays. A step is a whole file. */
#include "base/settings.h"
#include "debug/schedule.h"
#include "debug/suppressions.h"
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>

enum { STEP_SUPPRESSIONS, STEP_REPLAY, STEP_SETTINGS };
const unsigned target_kinds = STEP_SETTINGS + 1;

static struct suppressions suppressions;
static struct schedule schedule;
static struct settings settings;

static bool parse(const struct line_format *format, struct input *input, void *into)
{
    char problem[LINES_PROBLEM_SIZE] = "";
    size_t size = input->size;
    char *text = (char *)take_block(input, size);
    bool is_good = lines_parse(format, text, size, into, problem);

    REQUIRE(is_good == !*problem);
    EXPECT(is_good);
    free(text);
    return is_good;
}

/* What is written reads back the same. */
static void check_departure(const struct departure *departure)
{
    struct departure again;
    char text[200];

    departure_format(departure, text, sizeof(text));
    REQUIRE(!departure_parse(&again, text) && departures_are_equal(departure, &again));
}

void target_prepare(void)
{
}

void target_start(void)
{
}

void target_step(unsigned kind, struct input *input)
{
    static const struct frame frame = {.offset = 1, .module = "/usr/lib/libx.so.1"};
    static const struct places places = {1, {{"put", "/src/x.c", 40, &frame}}};

    suppressions.count = schedule.count = 0;
    schedule.wait = SCHEDULE_USUAL_WAIT;
    if (kind == STEP_SUPPRESSIONS && parse(&suppressions_format, input, &suppressions)) {
        bool is_matched = suppressions_match(&suppressions, FINDING_LEAK, &places);

        REQUIRE(suppressions.count <= MAX_SUPPRESSIONS && (suppressions.count || !is_matched));
        EXPECT(is_matched);
    } else if (kind == STEP_REPLAY && parse(&schedule_format, input, &schedule)) {
        REQUIRE(schedule.count <= MAX_DEPARTURES && schedule.wait >= MILLISECOND);
        for (unsigned i = 0; i < schedule.count; i++)
            check_departure(&schedule.departures[i]);
    } else if (kind == STEP_SETTINGS && parse(&settings_format, input, &settings)) {
        REQUIRE(settings.devices <= MAX_DEVICES && strlen(settings.node) < NODE_NAME_SIZE);
        EXPECT(settings.devices == 2);
    }
}

void target_finish(void)
{
}

static void play_text(unsigned kind, const char *text)
{
    put_bytes(text, strlen(text));
    play(kind);
}

static void every_kind(void)
{
    play_text(STEP_SUPPRESSIONS,
              "softhca suppressions 1\r\n\n# why\nlost-wakeup wait_*\nLEAK: x.c:40\n");
    play_text(STEP_SUPPRESSIONS, "\xef\xbb\xbf* libx.so* # all of it");
    play_text(STEP_REPLAY, "softhca replay 1\nwait 2.5ms\nlate-start app-0000.1 qp0 7\n"
                           "pause-before-arming app-1f00-rank1@a CQ2 0x10\n");
    play_text(STEP_SETTINGS,
              "# why\r\nsofthca_devices = 2\r\nSOFTHCA_NODE=a\nSOFTHCA_MEMLOCK=8M\n");
}

void target_make_seeds(void)
{
    seed("every_kind", every_kind);
}
