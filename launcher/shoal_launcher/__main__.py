from shoal_launcher.cli import shoal

shoal(prog_name="shoal")
