// The attnd command.
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "cli/command.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

static const subcommand *const subcommands[] = {&serve_command, &status_command, &check_command,
                                                &bench_command};

static void print_usage(FILE *to)
{
    fputs("attnd: attention as a service\n\nUsage: attnd COMMAND [OPTIONS]\n\n", to);
    for (int i = 0; i < COUNT_OF(subcommands); i++)
        fprintf(to, "  %-8s %s\n", subcommands[i]->name, subcommands[i]->summary);
    fputs("\nSee `attnd help COMMAND` and `attnd --version`.\n", to);
}

static bool asks_for_help(const char *argument)
{
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0;
}

static int flush_and_exit_status(void)
{
    fault why;
    if (output_flush(&why))
        return 0;
    fprintf(stderr, "attnd: %s\n", why.message);
    return EXIT_FAILED;
}

// Of attnd itself, if `command` is NULL.
static int print_help(const subcommand *command)
{
    if (command) {
        printf("Usage: attnd %s [OPTIONS]\n\n%s\n\n", command->name, command->summary);
        options_print_help(command->options, command->id, stdout);
    } else {
        print_usage(stdout);
    }
    return flush_and_exit_status();
}

static const subcommand *find_subcommand(const char *name)
{
    for (int i = 0; i < COUNT_OF(subcommands); i++)
        if (strcmp(name, subcommands[i]->name) == 0)
            return subcommands[i];
    return NULL;
}

static int refuse(const char *problem, const char *argument)
{
    char safe[MAX_NAME_BYTES];
    fprintf(stderr, "attnd: %s '%s'\n\n", problem,
            text_escape(safe, sizeof safe, argument, ESCAPE_PLAIN));
    print_usage(stderr);
    return EXIT_USAGE;
}

// `arguments` are those after the word help.
static int help(int count, char **arguments)
{
    if (count == 0 || strcmp(arguments[0], "help") == 0 || asks_for_help(arguments[0]))
        return print_help(NULL);
    const subcommand *command = find_subcommand(arguments[0]);
    if (!command)
        return refuse("unknown command", arguments[0]);
    return count > 1 ? refuse("help takes one command, and not also", arguments[1])
                     : print_help(command);
}

static int run(const subcommand *command, int count, char **arguments)
{
    for (int i = 0; i < count; i++)
        if (asks_for_help(arguments[i]))
            return print_help(command);
    fault why;
    if (command->run(count, arguments, &why))
        return 0;
    char safe[sizeof why.message * MAX_ESCAPE_BYTES];
    if (command_logs_errors)
        log_event(LOG_ERROR, "%s", why.message);
    else
        fprintf(stderr, "attnd %s: %s\n", command->name,
                text_escape(safe, sizeof safe, why.message, ESCAPE_PLAIN));
    return why.code == FAULT_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILED;
}

int main(int count, char **arguments)
{
    // CUDA streams that share a hardware queue wait for each other, and a cancellation or a decode
    // step must not wait for a prefill. The default is 8 queues, and a parent process may have
    // set 1.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);

    if (count < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    const char *name = arguments[1];
    const subcommand *command = find_subcommand(name);
    if (command)
        return run(command, count - 2, arguments + 2);
    if (strcmp(name, "help") == 0)
        return help(count - 2, arguments + 2);
    if (strcmp(name, "--version") == 0) {
        puts("attnd " ATTND_VERSION);
        return flush_and_exit_status();
    }
    return asks_for_help(name) ? print_help(NULL) : refuse("unknown command", name);
}
