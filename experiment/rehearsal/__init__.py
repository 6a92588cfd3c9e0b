"""`labrig check --rehearse`: three dry runs that show whether training repeats and resumes bit for bit.

The *straight* run takes a few steps without interruption. The *stopped* run repeats the first few of those
steps and is stopped, and the *resumed* run continues from its checkpoint. Each runs the real training loop in
its own subprocess.
"""
