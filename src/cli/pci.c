/* softhca pci: a ConnectX for a QEMU guest. */
#include "cli/cli.h"

#include "adapter/faults.h"
#include "base/random.h"
#include "card/mlx4/card.h"
#include "card/mlx5/card.h"
#include "card/pci/server.h"
#include "link/ether/ether.h"

#include <errno.h>
#include <getopt.h>
#include <netinet/ether.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <unistd.h>

static const char help[] =
    "Usage: softhca pci --socket PATH [OPTION...]\n"
    "Serve a ConnectX to a QEMU guest (10.1 or later) over vfio-user, until interrupted.\n"
    "\n"
    "  --socket PATH   where QEMU connects\n"
    "  --model NAME    connectx-3 (the default), connectx-5, or connectx, the first generation\n"
    "  --fabric NAME   plug the port into a fabric, with its programs and other cards\n"
    "  --link-layer roce|infiniband    the fabric's; the port is Ethernet or InfiniBand (roce)\n"
    "  --node NAME, --sm internal|external   as for 'softhca run'\n"
    "  --cable PATH    plug the port into another 'softhca pci' that is given the same PATH\n"
    "  --tap NAME      plug the port into an existing tap\n"
    "  --mac ADDRESS   the port's MAC address (default: one made from the socket's path)\n"
    "  --log LEVEL     on standard error: quiet, errors, calls or packets (errors)\n"
    "  --pcap FILE     capture the port's frames\n"
    "  --fault RULE    inject a fault; see 'softhca fault --help'\n"
    "  --strict        complete commands late, and interrupt when there is nothing to find\n"
    "  --seed N, --time-scale FACTOR   as for 'softhca run'\n"
    "  -h, --help      print this help\n"
    "\n"
    "The guest's memory must be shared:\n"
    "  qemu-system-x86_64 -M q35,memory-backend=m \\\n"
    "    -object memory-backend-memfd,id=m,size=1G,share=on \\\n"
    "    -device '{\"driver\":\"vfio-user-pci\",\"socket\":{\"type\":\"unix\",\"path\":\"PATH\"}}' "
    "...\n";

struct options {
    const char *socket, *cable, *tap, *mac;
    const struct model *model; /* NULL for the ConnectX-5 */
    bool has_fabric;
};

static const struct model *find_model(const char *name)
{
    if (strcmp(name, "connectx-5") == 0)
        return NULL;
    for (const struct model *model = models; model->name; model++)
        if (strcmp(model->name, name) == 0)
            return model;
    die(EXIT_USAGE, "--model is '%.80s': expected connectx-3, connectx-5 or connectx", name);
}

static void take_setting(const char *name, char *value)
{
    char *option = format_text("--%s", name);

    take_option(find_option(option), (char *[]){option, value, NULL}, 0);
    free(option);
}

static struct options parse_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"socket", required_argument, NULL, 's'},
        {"fabric", required_argument, NULL, 'f'},
        {"cable", required_argument, NULL, 'c'},
        {"tap", required_argument, NULL, 't'},
        {"mac", required_argument, NULL, 'm'},
        {"log", required_argument, NULL, 'l'},
        {"pcap", required_argument, NULL, 'l'},
        {"fault", required_argument, NULL, 'l'},
        {"seed", required_argument, NULL, 'l'},
        {"time-scale", required_argument, NULL, 'l'},
        {"strict", no_argument, NULL, 'l'},
        {"link-layer", required_argument, NULL, 'l'},
        {"node", required_argument, NULL, 'l'},
        {"sm", required_argument, NULL, 'l'},
        {"model", required_argument, NULL, 'o'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct options options = {.model = models};

    for (int option, index; (option = getopt_long(argc, argv, "+:h", known, &index)) != -1;) {
        switch (option) {
        case 's':
            options.socket = optarg;
            break;
        case 'c':
            options.cable = optarg;
            break;
        case 't':
            options.tap = optarg;
            break;
        case 'm':
            options.mac = optarg;
            break;
        case 'o':
            options.model = find_model(optarg);
            break;
        case 'f':
            options.has_fabric = true;
            take_setting(known[index].name, optarg);
            break;
        case 'l':
            take_setting(known[index].name, optarg);
            break;
        case 'h':
            fputs(help, stdout);
            exit(EXIT_SUCCESS);
        case ':':
            die(EXIT_USAGE, "%s needs a value", argv[optind - 1]);
        default:
            refuse_argument("pci", argv[optind - 1]);
        }
    }
    if (optind < argc)
        refuse_argument("pci", argv[optind]);
    if (!options.socket || !options.socket[0])
        die(EXIT_USAGE, "pci needs --socket PATH; see 'softhca pci --help'");
    if (!!options.cable + !!options.tap + options.has_fabric > 1)
        die(EXIT_USAGE, "the card has one port: give %s, not both",
            options.has_fabric ? "--fabric or another plug" : "--cable or --tap");
    if (options.cable && (!options.cable[0] || strcmp(options.cable, options.socket) == 0))
        die(EXIT_USAGE, "--cable needs a path of its own");
    return options;
}

/* Two cards have two sockets, so they differ; and a card keeps its address when it restarts. */
static void choose_mac(const struct options *options, uint8_t mac[WIRE_MAC_SIZE])
{
    enum { LOCALLY_ADMINISTERED = 0x02 };
    struct ether_addr given;

    if (!options->mac) {
        char *directory = options->socket[0] == '/' ? NULL : getcwd(NULL, 0);
        char *path = format_text("%s/%s", directory ? directory : "", options->socket);
        uint64_t hash = hash_bytes(path, strlen(path));

        memcpy(mac, &hash, WIRE_MAC_SIZE);
        mac[0] = LOCALLY_ADMINISTERED;
        free(directory);
        free(path);
        return;
    }
    if (strlen(options->mac) > strlen("00:00:00:00:00:00") || !ether_aton_r(options->mac, &given) ||
        wire_mac_is_multicast(given.ether_addr_octet) ||
        memcmp(&given, &(struct ether_addr){0}, sizeof(given)) == 0)
        die(EXIT_USAGE, "--mac is '%s': expected a unicast address, such as 02:00:00:00:00:01",
            options->mac);
    memcpy(mac, &given, WIRE_MAC_SIZE);
}

static int watch_stop_signals(void)
{
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC);
}

/* These two return an exit status. */

static int serve(struct chassis *card, const char *path)
{
    bool listening;
    int stop = watch_stop_signals(), listener = ether_meet(path, &listening);

    if (listener < 0 || !listening) {
        log_line("cannot listen at %s: %s", path, strerror(listener < 0 ? -listener : EADDRINUSE));
        return EXIT_FAILURE;
    }

    int error = server_run(&card->function, listener, stop);

    unlink(path);
    if (error)
        log_line("cannot go on: %s", strerror(-error));
    return error ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int plug_and_serve(struct chassis *card, const struct options *options)
{
    struct link_owner *owner = &card->shard->owner;
    struct link *link;
    int error = options->has_fabric ? chassis_open_bridge(card, &link)
                : options->cable    ? ether_open_cable(owner, options->cable, &link)
                : options->tap      ? ether_open_tap(owner, options->tap, &link)
                                    : ether_open_nothing(owner, &link);

    if (!error) {
        chassis_plug(card, link);
        return serve(card, options->socket);
    }
    if (options->cable)
        log_line("cannot plug into the cable %s: %s", options->cable, strerror(-error));
    else if (options->tap)
        log_line(
            "cannot plug into the tap %s: %s; 'ip tuntap add NAME mode tap user USER' makes one",
            options->tap, strerror(-error));
    else
        log_line("cannot plug the card in: %s", strerror(-error));
    return EXIT_FAILURE;
}

static void check_card_rules(const char *text)
{
    struct fault_rules rules = {0};
    char problem[FAULT_PROBLEM_SIZE];

    if (!fault_rules_parse(&rules, text, problem))
        die(EXIT_USAGE, "%s", problem);
    for (unsigned i = 0; i < rules.count; i++)
        if (!fault_suits_card(&rules.rules[i]))
            die(EXIT_USAGE, "a card takes only the fault rules for packets, its port, QPs and "
                            "requests: not fail, cq-fatal, srq-fatal, device-fatal or op=cm");
}

int pci_main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    struct settings settings;
    struct chassis_choices choices = {.settings = &settings, .joins_fabric = options.has_fabric};
    struct chassis *card;

    load_settings(&settings);
    log_level = settings.log;
    if (settings.link_layer == LAYER_INFINIBAND && !options.has_fabric)
        die(EXIT_USAGE, "an InfiniBand port needs --fabric NAME, which has the switch");
    if (*settings.node && !options.has_fabric)
        die(EXIT_USAGE, "--node needs --fabric NAME");
    choose_mac(&options, choices.mac);
    if (*settings.faults)
        check_card_rules(settings.faults);
    if (*settings.pcap)
        prepare_capture(settings.pcap);

    int error =
        options.model ? card_create(options.model, &choices, &card) : cx5_create(&choices, &card);

    if (error)
        die(EXIT_FAILURE, "cannot start the card: %s", strerror(-error));

    int status = plug_and_serve(card, &options);

    chassis_destroy(card);
    return status;
}
