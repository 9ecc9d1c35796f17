#include "launcher/command.hpp"

namespace zt {

Command train_command();
Command init_command();
Command plan_command();
Command doctor_command();
Command tokenize_command();
Command data_command();
Command eval_command();
Command export_command();
Command generate_command();
Command import_deepspeed_command();
Command reference_command();
Command completion_command();

std::vector<Command> all_commands() {
  return {train_command(),     init_command(),      plan_command(),   doctor_command(),   tokenize_command(),
          data_command(),      eval_command(),      export_command(), generate_command(), import_deepspeed_command(),
          reference_command(), completion_command()};
}

}  // namespace zt
