#include "adapter/listings.h"

#include "base/checkers.h"
#include "base/descriptor.h"

/* Under the descriptors' lock, which no fork leaves held. */
static struct list listings = {&listings, &listings};
static struct tables *tables;
static uint32_t first_free; /* each free record's `number` is the place of the next */

static uint32_t take_place(void)
{
    uint32_t place = first_free;

    if (place)
        first_free = tables->objects[place - 1].number % (TABLES_MAX_OBJECTS + 1);
    else if (tables->objects_used < TABLES_MAX_OBJECTS)
        place = ++tables->objects_used;
    return place;
}

static void publish(struct listing *listing)
{
    if (tables && (listing->place || (listing->place = take_place())))
        tables->objects[listing->place - 1] = listing->object;
}

void listing_show(struct listing *listing, const struct listed_object *object)
{
    descriptors_lock();
    if (!listing->object.kind)
        list_append(&listings, &listing->node);
    listing->object = *object;
    publish(listing);
    descriptors_unlock();
}

void listing_hide(struct listing *listing)
{
    if (!listing->object.kind)
        return;
    descriptors_lock();
    list_remove(&listing->node);
    if (tables && listing->place) {
        tables->objects[listing->place - 1] = (struct listed_object){.number = first_free};
        first_free = listing->place;
    }
    *listing = (struct listing){0};
    descriptors_unlock();
}

void listings_move_to(struct tables *new_tables)
{
    descriptors_lock();
    tables = new_tables;
    first_free = 0;
    if (tables) {
        list_for_each (node, &listings) {
            struct listing *listing = container_of(node, struct listing, node);

            listing->place = 0;
            publish(listing);
        }
    }
    descriptors_unlock();
}

/* The list would hide from Valgrind that the program has lost an object. */
__attribute__((destructor)) static void let_go(void)
{
    if (!is_on_valgrind())
        return;
    descriptors_lock();
    while (list_pop(&listings))
        continue;
    descriptors_unlock();
}
