#include "card/mlx4/card.h"

/* Linux turns a line off whose interrupts nobody claims, but starts counting anew after 100 ms. */
#define NEIGHBOUR_INTERVAL (250 * MILLISECOND)

static void explain(struct card *card, enum stray_cause cause)
{
    static const char *const reasons[] = {
        [STRAY_SHARED_LINE] = "another device shares the INTx line, and has raised it",
        [STRAY_TAKEN] = "an earlier pass has taken the entries that it was raised for",
    };
    bool is_news = chassis_is_strict(&card->chassis) && !(card->strays.explained >> cause & 1);

    if (log_enabled(is_news ? LOG_ERRORS : LOG_CALLS))
        log_line("an interrupt finds no entry that software owns: %s", reasons[cause]);
    card->strays.explained |= 1 << cause;
}

void strays_note_assertion(struct card *card)
{
    card->strays.cause = STRAY_TAKEN;
}

void strays_begin_pass(struct card *card, bool has_entries)
{
    if (!has_entries)
        explain(card, card->strays.cause);
    card->strays.cause = STRAY_SHARED_LINE;
    card->strays.has_handler = true;
    card->strays.pass_has_taken = false;
}

void strays_note_taking(struct card *card, unsigned vector, bool is_empty)
{
    card->strays.pass_has_taken = true;
    if (chassis_is_strict(&card->chassis) && pci_uses_msix(&card->chassis.function.config) &&
        is_empty) {
        interrupts_raise_vector(&card->chassis.function.interrupts, vector);
        explain(card, STRAY_TAKEN);
    }
}

void strays_end_pass(struct card *card)
{
    if (chassis_is_strict(&card->chassis) && card->strays.pass_has_taken &&
        pci_uses_line(&card->chassis.function.config)) {
        interrupts_pulse_line(&card->chassis.function.interrupts);
        card->strays.cause = STRAY_TAKEN;
    }
    card->strays.pass_has_taken = false;
}

/*
 * The machine lowers the line only at the guest's next access to the card. So the neighbour waits
 * until there is a handler that makes one.
 */
uint64_t strays_run(struct card *card, uint64_t now)
{
    struct strays *strays = &card->strays;

    if (!chassis_is_strict(&card->chassis) || !strays->has_handler ||
        !pci_uses_line(&card->chassis.function.config))
        return TIME_NEVER;
    if (now >= strays->next_neighbour) {
        if (strays->next_neighbour)
            interrupts_pulse_line(&card->chassis.function.interrupts);
        strays->next_neighbour = now + NEIGHBOUR_INTERVAL;
    }
    return strays->next_neighbour;
}
