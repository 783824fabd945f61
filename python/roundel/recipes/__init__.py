"""Commands that train and run standard models with Keras 3. Importing this loads no framework."""
