#include "conform/report.h"

#include <jansson.h>
#include <string.h>

static const char *const verdict_words[VERDICTS] = {"pass", "fail", "skip"};

size_t report_count(const struct report *report, enum verdict verdict)
{
    size_t count = 0;

    for (size_t i = 0; i < report->count; i++)
        count += report->entries[i].verdict == verdict;
    return count;
}

static double total_seconds(const struct report *report)
{
    double seconds = 0;

    for (size_t i = 0; i < report->count; i++)
        seconds += report->entries[i].seconds;
    return seconds;
}

static void print_rule(FILE *out, const struct check *check)
{
    fprintf(out, "      rule:   %s\n      source: %s\n", check->rule, check->source);
}

void report_text_entry(FILE *out, const struct entry *entry, bool verbose)
{
    if (entry->verdict == FAILED)
        fprintf(out, "FAIL  %s\n      %s\n", entry->name, entry->detail);
    else if (entry->detail[0])
        fprintf(out, "%s  %s  (%s)\n", verdict_words[entry->verdict], entry->name, entry->detail);
    else
        fprintf(out, "%s  %s\n", verdict_words[entry->verdict], entry->name);
    if (verbose || entry->verdict == FAILED)
        print_rule(out, entry->check);
    fflush(out);
}

void report_text_summary(FILE *out, const struct report *report)
{
    fprintf(out, "\n%s port %d, GID index %d: %zu passed, %zu failed, %zu skipped in %.1f s\n",
            report->device, report->port, report->gid_index, report_count(report, PASSED),
            report_count(report, FAILED), report_count(report, SKIPPED), total_seconds(report));
}

void report_text_list(FILE *out, const struct report *report, bool verbose)
{
    for (size_t i = 0; i < report->count; i++) {
        fprintf(out, "%s\n", report->entries[i].name);
        if (verbose)
            print_rule(out, report->entries[i].check);
    }
}

static json_t *entry_as_json(const struct entry *entry, bool has_run)
{
    const struct check *check = entry->check;
    json_t *object = json_pack("{ss ss ss ss}", "name", entry->name, "group", check->group, "rule",
                               check->rule, "source", check->source);

    if (has_run)
        json_object_update_new(object,
                               json_pack("{ss ss sf}", "result", verdict_words[entry->verdict],
                                         "detail", entry->detail, "seconds", entry->seconds));
    return object;
}

int report_json(FILE *out, const struct report *report)
{
    json_t *root = json_object(), *checks = json_array();
    int error = 0;

    if (report->device)
        error |= json_object_update_new(
            root,
            json_pack("{ss si si si si si}", "device", report->device, "port", report->port,
                      "gid_index", report->gid_index, "passed", (int)report_count(report, PASSED),
                      "failed", (int)report_count(report, FAILED), "skipped",
                      (int)report_count(report, SKIPPED)));
    for (size_t i = 0; i < report->count; i++)
        error |= json_array_append_new(checks, entry_as_json(&report->entries[i], report->device));
    error |= json_object_set_new(root, "checks", checks);
    if (!error)
        error = json_dumpf(root, out, JSON_INDENT(2) | JSON_REAL_PRECISION(4));
    fputc('\n', out);
    json_decref(root);
    return error;
}

static void print_escaped(FILE *out, const char *text)
{
    for (; *text; text++) {
        if (strchr("<>&\"", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
    }
}

static void print_test_case(FILE *out, const struct entry *entry)
{
    fprintf(out, "  <testcase classname=\"%s\" name=\"%s\" time=\"%.3f\">", entry->check->group,
            strchr(entry->name, '/') + 1, entry->seconds);
    if (entry->verdict != PASSED) {
        const char *element = entry->verdict == FAILED ? "failure" : "skipped";

        fprintf(out, "<%s message=\"", element);
        print_escaped(out, entry->detail);
        fputs("\">", out);
        print_escaped(out, entry->check->rule);
        fputs(" Source: ", out);
        print_escaped(out, entry->check->source);
        fprintf(out, "</%s>", element);
    } else if (entry->detail[0]) {
        fputs("<system-out>", out);
        print_escaped(out, entry->detail);
        fputs("</system-out>", out);
    }
    fputs("</testcase>\n", out);
}

void report_junit(FILE *out, const struct report *report)
{
    fputs("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuite name=\"", out);
    print_escaped(out, report->device);
    fprintf(out, "\" tests=\"%zu\" failures=\"%zu\" errors=\"0\" skipped=\"%zu\" time=\"%.3f\">\n",
            report->count, report_count(report, FAILED), report_count(report, SKIPPED),
            total_seconds(report));
    for (size_t i = 0; i < report->count; i++)
        print_test_case(out, &report->entries[i]);
    fputs("</testsuite>\n", out);
}
